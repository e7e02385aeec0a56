// Signs in, and keeps the key that writes need. Storage belongs to one port, where a cookie does not.
const KEY = "evenhand-key";
const PLACE = "evenhand-place";
const byId = (id) => document.getElementById(id);
const onSignInRoute = /^\/sign-in(\/|$)/.test(location.pathname);

// The tab remembers where it was going, since the trip to the provider and back loses the address.
function rememberPlace() {
  if (!onSignInRoute) sessionStorage.setItem(PLACE, location.href);
}

function resume(key) {
  localStorage.setItem(KEY, key);
  const place = new URL(sessionStorage.getItem(PLACE) ?? "/", location.href);
  sessionStorage.removeItem(PLACE);
  // A change of fragment alone loads nothing, and a reload could repeat a rejected write.
  history.replaceState(null, "", "/sign-in");
  location.replace(place);
}

async function signIn(secret, message) {
  rememberPlace();
  const body = new URLSearchParams({ secret });
  const reply = await fetch("/sign-in", { method: "POST", body }).catch(() => null);
  if (reply?.ok) return resume((await reply.json()).key);
  const problems = {
    401: message,
    403: "That secret is for a program that asks for assignments. It cannot open the dashboard.",
    503: "The store cannot be reached, so nobody can sign in. Try again shortly.",
  };
  if (byId("sign-in-error")) {
    byId("sign-in-error").textContent = problems[reply?.status] ?? "The server cannot be reached.";
  }
}

function useLink() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (!code) return;
  history.replaceState(null, "", location.pathname + location.search);
  signIn(code, "This link has expired. Ask for a new one, or enter a token.");
}
useLink();
addEventListener("hashchange", useLink);

byId("sign-in")?.addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(event.target.secret.value, "That token is wrong, has expired or was revoked.");
});
byId("single-sign-on")?.addEventListener("click", rememberPlace);
if (byId("signed-in")) resume(byId("signed-in").dataset.key);
byId("sign-out")?.addEventListener("submit", () => localStorage.removeItem(KEY));

addEventListener("submit", ({ target: form }) => {
  const field = form.querySelector("input[type=hidden][name=key]");
  if (field) field.value = localStorage.getItem(KEY) ?? "";
}, true);
