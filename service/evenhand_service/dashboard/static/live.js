// Fetches the page again and changes only what differs, so that focus, scroll, and what is open or typed all stay.
const EVERY_MS = 2000;
const TIMEOUT_MS = 10000;
const byId = (id) => document.getElementById(id);

function morph(old, fresh) {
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

async function load(url) {
  const reply = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return { status: reply.status, page: new DOMParser().parseFromString(await reply.text(), "text/html") };
}

function warn(text) {
  if (byId("stale").textContent !== text) byId("stale").textContent = text;
}

async function refresh() {
  const { status, page } = await load(location.href).catch(() => ({}));
  if (status === 200 || status === 404) {
    morph(byId("main"), page.getElementById("main"));
    document.title = page.title;
    warn("");
  } else if (status === 401) {
    warn("Not updating: you are signed out. Reload the page to sign in.");
  } else {
    warn(`Not updating: ${page?.getElementById("problem")?.textContent ?? "the server cannot be reached."}`);
  }
}

async function keepFresh(toggle) {
  toggle.addEventListener("click", () => {
    toggle.ariaPressed = toggle.ariaPressed !== "true";
    toggle.textContent = toggle.ariaPressed === "true" ? "Live" : "Paused";
  });
  for (;;) {
    await new Promise((resume) => setTimeout(resume, EVERY_MS));
    // Selected text is about to be copied.
    if (toggle.ariaPressed === "true" && !document.hidden && getSelection().isCollapsed) await refresh().catch(reportError);
  }
}
if (byId("live")) keepFresh(byId("live"));

for (const form of document.querySelectorAll("form[data-updates]")) {
  let latest;
  form.addEventListener("input", async () => {
    const url = (latest = `?${new URLSearchParams(new FormData(form))}`);
    const { page } = await load(url).catch(() => ({}));
    if (url !== latest) return;
    const answer = page?.getElementById(form.dataset.updates);
    warn(answer ? "" : "Not updating: submit the form to see why.");
    if (!answer) return;
    morph(byId(form.dataset.updates), answer);
    history.replaceState(null, "", url);
  });
}
