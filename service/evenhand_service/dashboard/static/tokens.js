// A token's secret is in one reply only. A second click or a reload would replace that reply with a refusal.
const form = document.getElementById("new-token");
let sent = false;
form?.addEventListener("submit", (event) => {
  if (sent) event.preventDefault();
  sent = true;
});
// A request that was stopped can be sent again.
for (const [target, type] of [[window, "pageshow"], [form, "input"]]) {
  target?.addEventListener(type, () => (sent = false));
}

const secret = document.getElementById("secret");
if (secret) {
  secret.select();
  history.replaceState(null, "", "/tokens");
}
