// oidc-provider, a certified OpenID provider, on loopback. Its one argument is JSON: {port, client, accounts}.
// POST /control lets a test rotate the signing key, and alter the ID tokens that are issued from then on.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { SignJWT, decodeJwt } from "jose";
import Provider from "oidc-provider";

const { port, client, accounts } = JSON.parse(process.argv[2]);
const keys = [];
let provider, handle;
let fault = {};

function rotate() {
  const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
  keys.unshift({ privateKey, kid: randomUUID() });
  provider = new Provider(`http://localhost:${port}`, {
    clients: [client],
    jwks: { keys: [{ ...privateKey.export({ format: "jwk" }), kid: keys[0].kid }] },
    cookies: { keys: ["only-for-tests"] },
    claims: { email: ["email", "email_verified"], profile: ["groups"] },
    pkce: { required: () => true },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...accounts[sub] }) }),
    // The built-in pages load a font from another host.
    features: { devInteractions: { enabled: false } },
    renderError: (context, error) => (context.body = error),
  });
  provider.use(async (context, next) => {
    await next();
    if (context.body?.id_token && Object.keys(fault).length) {
      const { privateKey, kid } = keys[fault.withdrawn_key ? 1 : 0];
      context.body.id_token = await new SignJWT({ ...decodeJwt(context.body.id_token), ...fault.claims })
        .setProtectedHeader({ alg: "RS256", kid: fault.current_kid ? keys[0].kid : kid })
        .sign(privateKey);
    }
  });
  handle = provider.callback();
}

async function interact(request, response, accountId) {
  const { params } = await provider.interactionDetails(request, response);
  if (accountId === null) {
    response.setHeader("content-type", "text/html");
    return response.end("<form><input name=account><button>Continue</button></form>");
  }
  if (!accounts[accountId]) return provider.interactionFinished(request, response, { error: "access_denied" });
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
}

rotate();
createServer(async (request, response) => {
  const url = new URL(request.url, "http://localhost");
  if (url.pathname.startsWith("/interaction/")) return interact(request, response, url.searchParams.get("account"));
  if (url.pathname !== "/control") return handle(request, response);
  const { rotate: rotating, ...asked } = await json(request);
  if (rotating) rotate();
  fault = asked;
  response.end();
}).listen(port, "127.0.0.1");
