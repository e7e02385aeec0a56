// Fetches the page again and changes only what differs, so that focus, scroll, and what is open or typed all stay.
import { morph } from "./morph.js";

const EVERY_MS = 2000;
const TIMEOUT_MS = 10000;
const byId = (id) => document.getElementById(id);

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
  let wanted = true;
  // Selected text is about to be copied, so it must not change.
  const show = () => {
    toggle.ariaPressed = wanted && getSelection().isCollapsed;
    toggle.textContent = toggle.ariaPressed === "true" ? "Live" : wanted ? "Paused while text is selected" : "Paused";
  };
  toggle.addEventListener("click", () => {
    wanted = toggle.ariaPressed !== "true";
    if (wanted) getSelection().removeAllRanges();
    show();
  });
  document.addEventListener("selectionchange", show);
  for (;;) {
    await new Promise((resume) => setTimeout(resume, EVERY_MS));
    if (toggle.ariaPressed === "true" && !document.hidden) await refresh().catch(reportError);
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
