// Starts many ModelInfer calls with one deadline, on one connection, and then asks ServerLive.
// Prints how many of those calls ended with each status, and how ServerLive did.
const { connect, options, outcome, print } = require("./connect.js");

async function main() {
  const client = connect("inference.GRPCInferenceService");
  await outcome(client, "ServerLive", {});
  const deadline = Date.now() + options.timeout_s * 1000;
  const calls = Array.from({ length: options.calls }, () =>
    outcome(client, "ModelInfer", options.request, { deadline }),
  );
  const counts = {};
  for (const result of await Promise.all(calls)) {
    const [status] = result.split(":");
    counts[status] = (counts[status] ?? 0) + 1;
  }
  print({ counts, live: await outcome(client, "ServerLive", {}) });
  client.close();
}

main();
