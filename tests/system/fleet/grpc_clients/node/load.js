// Calls ModelInfer on one connection until a call fails, and prints how many calls ended in each way.
// Some callers wait for each reply. Others call at a fixed rate, and so can cross a GOAWAY.
const { connect, options, outcome, print } = require("./connect.js");

const WAITING_CALLERS = 8;
const MAX_IN_FLIGHT = 200;

const client = connect("inference.GRPCInferenceService");
const inFlight = new Set();
const counts = {};
let failed = false;

async function call() {
  const deadline = Date.now() + options.timeout_s * 1000;
  const pending = outcome(client, "ModelInfer", options.request, { deadline });
  inFlight.add(pending);
  const result = await pending;
  inFlight.delete(pending);
  counts[result] = (counts[result] ?? 0) + 1;
  failed ||= result !== "OK";
}

async function keepCalling() {
  while (!failed) await call();
}

async function main() {
  const timer = setInterval(() => inFlight.size < MAX_IN_FLIGHT && call(), 1);
  await Promise.all(Array.from({ length: WAITING_CALLERS }, keepCalling));
  clearInterval(timer);
  await Promise.all(inFlight);
  print(counts);
  client.close();
}

main();
