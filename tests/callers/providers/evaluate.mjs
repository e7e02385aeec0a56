// Evaluates each case on standard input through OpenFeature's provider, and prints the details as JSON.
import { json } from "node:stream/consumers";
import { OFREPProvider } from "@openfeature/ofrep-provider";
import { OpenFeature } from "@openfeature/server-sdk";

const headers = [["Authorization", `Bearer ${process.env.EVENHAND_API_KEY}`]];
await OpenFeature.setProviderAndWait(new OFREPProvider({ baseUrl: process.env.EVENHAND_URL, headers }));
const client = OpenFeature.getClient();
const getters = { string: "String", boolean: "Boolean", integer: "Number", float: "Number", object: "Object" };

for (const { type, flag, fallback, unit, attributes } of await json(process.stdin)) {
  const context = { ...attributes, targetingKey: unit || undefined };
  const found = await client[`get${getters[type]}Details`](flag, fallback, context);
  const { value, reason, variant, errorCode: error, flagMetadata } = found;
  console.log(JSON.stringify({ value, reason, variant, error, experiment: flagMetadata.experiment }));
}
