// Makes `old` equal to `fresh`, and changes only what differs.
export function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  // A node with an id is matched only by that id, so that a focused link never comes to mean something else.
  const named = new Map([...old.children].filter((child) => child.id).map((child) => [child.id, child]));
  const unnamed = Map.groupBy([...old.childNodes].filter((child) => !child.id), (child) => child.nodeName);
  const wanted = [...fresh.childNodes].map((child) => {
    const match = child.id ? named.get(child.id) : unnamed.get(child.nodeName)?.shift();
    if (match?.nodeName !== child.nodeName) return child;
    morph(match, child);
    return match;
  });
  // Moving an element would take its focus, so the elements go first, and text is fitted around them.
  const kept = new Set(wanted);
  for (const child of [...old.childNodes]) if (!kept.has(child)) child.remove();
  wanted.filter((child) => child.nodeType === Node.ELEMENT_NODE).forEach((child, index) => {
    if (old.children[index] !== child) old.insertBefore(child, old.children[index] ?? null);
  });
  wanted.reduceRight((next, child) => {
    const placed = child.nodeType === Node.ELEMENT_NODE || (child.parentNode === old && child.nextSibling === next);
    return placed ? child : old.insertBefore(child, next);
  }, null);
}
