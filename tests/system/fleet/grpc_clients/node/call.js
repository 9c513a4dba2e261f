// Makes one call with the requests on stdin, one to a line, and prints its responses and status.
// SIGINT cancels the call. The connection then stays open until the process is killed, so that the
// server cannot mistake a cancellation or a deadline for a client that has gone.
const readline = require("node:readline");
const grpc = require("@grpc/grpc-js");
const { connect, options, print } = require("./connect.js");

const [service, name] = options.method.split("/");
const client = connect(service);
const { requestStream, responseStream } = client[name];
const metadata = new grpc.Metadata();
for (const [key, value] of Object.entries(options.metadata)) metadata.add(key, value);

// A schema loaded from descriptors has lists of entries where protobuf's JSON has maps. These two
// functions convert `parameters`, the only maps that the tests use.
function parse(line) {
  const entries = (map) => Object.entries(map).map(([key, value]) => ({ key, value }));
  return JSON.parse(line, (field, value) => (field === "parameters" ? entries(value) : value));
}

function printResponse(response) {
  const map = (entries) => Object.fromEntries(entries.map(({ key, value }) => [key, value]));
  print({ response }, (field, value) => (field === "parameters" ? map(value) : value));
}

function start(...request) {
  const deadline = Date.now() + options.timeout_s * 1000;
  const callback = responseStream ? [] : [(error, response) => error || printResponse(response)];
  const call = client[name](...request, metadata, { deadline }, ...callback);
  call.on("data", (response) => printResponse(response));
  call.on("error", () => {}); // The status says the same.
  const status = new Promise((resolve) => call.on("status", resolve));
  // The status can overtake the last responses of a stream that succeeds, but "end" cannot.
  const ended = new Promise((resolve) => call.on("end", resolve));
  status.then(async ({ code, details }) => {
    if (responseStream && code === grpc.status.OK) await ended;
    print({ code, details });
  });
  process.on("SIGINT", () => call.cancel());
  return call;
}

const lines = readline.createInterface({ input: process.stdin });
if (requestStream) {
  const call = start();
  lines.on("line", (line) => call.write(parse(line)));
  lines.on("close", () => call.end());
} else {
  lines.once("line", (line) => start(parse(line)));
}
setInterval(() => {}, 60_000);
