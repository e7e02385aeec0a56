// Signs in, and keeps the key that writes need. Storage belongs to one port, where a cookie does not.
const KEY = "evenhand-key";
const AUTHOR = "evenhand-author";
const byId = (id) => document.getElementById(id);

async function signIn(secret, message) {
  const body = new URLSearchParams({ secret });
  const reply = await fetch("/sign-in", { method: "POST", body }).catch(() => null);
  if (reply?.ok) {
    localStorage.setItem(KEY, (await reply.json()).key);
    // Not a reload, which could repeat a rejected write.
    location.replace(location.pathname + location.search);
  } else if (byId("sign-in-error")) {
    byId("sign-in-error").textContent = reply ? message : "The server cannot be reached.";
  }
}

function useLink() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (!code) return;
  history.replaceState(null, "", location.pathname + location.search);
  signIn(code, "This link has expired. Ask for a new one, or enter the token.");
}
useLink();
addEventListener("hashchange", useLink);

byId("sign-in")?.addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(event.target.secret.value, "That is not the admin token.");
});
byId("sign-out")?.addEventListener("submit", () => localStorage.removeItem(KEY));

const confirmation = byId("confirm");
if (confirmation) {
  confirmation.author.value ||= localStorage.getItem(AUTHOR) ?? "";
  confirmation.addEventListener("submit", () => {
    confirmation.key.value = localStorage.getItem(KEY) ?? "";
    localStorage.setItem(AUTHOR, confirmation.author.value);
  });
  // The plan on the page is for the old choice, so it cannot be confirmed until it is made again.
  byId("choice")?.addEventListener("input", () => {
    confirmation.querySelector("button").disabled = true;
    byId("plan").classList.add("outdated");
  });
}
