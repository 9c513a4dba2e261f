// What the programs share. Each takes its options as one JSON argument, and prints JSON lines.
const fs = require("node:fs");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const options = JSON.parse(process.argv[2]);
const definitions = loader.loadFileDescriptorSetFromBuffer(fs.readFileSync(options.descriptors), {
  longs: String,
  enums: String,
  bytes: String,
});

// Returns a client of the service, with a connection of its own.
function connect(service) {
  const read = (path) => (path ? fs.readFileSync(path) : null);
  const credentials = options.root
    ? grpc.credentials.createSsl(read(options.root), read(options.identity), read(options.identity))
    : grpc.credentials.createInsecure();
  const Client = grpc.makeClientConstructor(definitions[service], service);
  return new Client(options.address, credentials, {
    "grpc.enable_http_proxy": 0,
    "grpc.max_receive_message_length": -1,
    "grpc.default_compression_algorithm": grpc.compressionAlgorithms[options.compression ?? "identity"],
    // Node refuses to name an IP address as a TLS server.
    ...(options.root && { "grpc.ssl_target_name_override": "localhost" }),
  });
}

function print(value, replacer) {
  process.stdout.write(JSON.stringify(value, replacer) + "\n");
}

// Returns a promise of how a unary call ended: "OK", or its status and message.
function outcome(client, method, request, callOptions = {}) {
  return new Promise((resolve) =>
    client[method](request, callOptions, (error) =>
      resolve(error ? `${grpc.status[error.code]}: ${error.details}` : "OK"),
    ),
  );
}

module.exports = { connect, options, outcome, print };
