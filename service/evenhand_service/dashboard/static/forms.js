// Sends #choice and #confirm in the background, so that no page in the history is the reply to a POST.
// What was typed is kept for this tab, and comes back after Back, Reload or signing in again.
import { morph } from "./morph.js";

const TYPED = `evenhand-typed:${location.pathname}${location.search}`;
const RESUME = "evenhand-resume";
const AUTHOR = "evenhand-author";
const REDRAW_AFTER_MS = 300;
const byId = (id) => document.getElementById(id);
const entries = (form) => (form ? Object.fromEntries(new FormData(form)) : {});
const isLong = () => byId("choice")?.method === "post";
let busy = false;
let edits = 0;

function warn(text) {
  byId("stale").textContent = text;
}

function remember() {
  const { reason } = entries(byId("confirm"));
  const typed = { ...(isLong() && entries(byId("choice"))), ...(reason && { reason }), key: undefined };
  try {
    sessionStorage.setItem(TYPED, JSON.stringify({ ...typed, step: byId("confirm") ? "plan" : "redraw" }));
  } catch {
    warn("This is too long for the browser to keep, so do not leave the page before you confirm.");
  }
}

function prepare() {
  const author = byId("confirm")?.elements.author;
  if (author) author.value ||= localStorage.getItem(AUTHOR) ?? "";
  const kind = entries(byId("choice"));
  for (const part of document.querySelectorAll("[data-when]")) {
    const [name, ...values] = part.dataset.when.split(" ");
    const [other, value] = (part.dataset.unless ?? "").split(" ");
    const excluded = kind.kind === "ab" && value !== undefined && kind[other] === value;
    part.hidden = excluded || !values.includes(kind[name]);
  }
}

function post(fields) {
  const body = new URLSearchParams({ ...fields, key: localStorage.getItem("evenhand-key") ?? "" });
  return fetch(location.href, { method: "POST", body });
}

const parsed = async (reply) => new DOMParser().parseFromString(await reply.text(), "text/html");

async function send(fields, form) {
  if (busy) return;
  busy = true;
  const before = edits;
  try {
    const reply = await post(fields);
    if (reply.redirected) {
      sessionStorage.removeItem(TYPED);
      location.assign(reply.url);
      return;
    }
    if (reply.status === 401) {
      sessionStorage.setItem(RESUME, TYPED);
      // Sent again as a page, and as no more than a redraw, it is answered by the sign-in page.
      form?.append(Object.assign(document.createElement("input"), { type: "hidden", name: "step", value: "redraw" }));
      form?.submit();
      return;
    }
    const page = await parsed(reply);
    if (!page.getElementById("outcome")) {
      warn(page.getElementById("problem")?.textContent ?? "The server failed. Look at History before you try again.");
    } else if (before === edits) {
      warn("");
      byId("main").replaceChildren(...page.getElementById("main").childNodes);
      prepare();
      remember();
      const added = fields.add && [...document.querySelectorAll(`[data-group="${fields.add}"] > .row`)].at(-1);
      const group = fields.remove && document.querySelector(`[name=add][value="${fields.remove.replace(/\.\d+$/, "")}"]`);
      (added?.querySelector("input, select") || group || (fields.step !== "redraw" && byId("outcome")) || null)?.focus();
    }
  } catch {
    warn(fields.step ? "The server cannot be reached. Try again." : "No reply came. Confirm again: it is applied only once.");
  }
  busy = false;
}

async function updateAside(asked) {
  if (asked !== edits) return;
  const fresh = await post({ ...entries(byId("choice")), step: "redraw" }).then(parsed).catch(() => null);
  if (asked !== edits) return;
  for (const part of fresh?.querySelectorAll("[data-follows]") ?? []) morph(byId(part.id), part);
}

addEventListener("input", ({ target }) => {
  if (target.form?.id === "choice") {
    edits += 1;
    // The plan on the page is for the old choice.
    byId("outcome").replaceChildren();
    prepare();
    if (document.querySelector("[data-follows]")) setTimeout(updateAside, REDRAW_AFTER_MS, edits);
  }
  if (target.form?.matches("#choice, #confirm")) remember();
});

// The page may have changed under the second click of a double click.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("#main button")) event.preventDefault();
  if (event.target.id === "cancel") sessionStorage.removeItem(TYPED);
});

addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  if (!form.matches("#choice[method=post], #confirm")) return;
  event.preventDefault();
  remember();
  if (form.id === "confirm") {
    if (form.elements.author) localStorage.setItem(AUTHOR, form.elements.author.value);
    send({ ...entries(byId("choice")), ...entries(form) }, form);
  } else {
    const rows = submitter?.name ? { [submitter.name]: submitter.value } : null;
    send({ ...entries(form), ...rows, step: rows ? "redraw" : "plan" }, form);
  }
});

addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

prepare();
const returned = performance.getEntriesByType("navigation")[0].type !== "navigate" || sessionStorage.getItem(RESUME) === TYPED;
sessionStorage.removeItem(RESUME);
if (!returned) sessionStorage.removeItem(TYPED);
else if (sessionStorage.getItem(TYPED)) {
  const typed = JSON.parse(sessionStorage.getItem(TYPED));
  if (isLong()) send(typed, byId("choice"));
  else if (typed.reason && byId("confirm")) byId("confirm").elements.reason.value = typed.reason;
}
