// Runs the WebAssembly engine of Perfetto's UI, with standard input and output as its RPC pipe.
// The engine is built for a web worker, so it gets a context that looks like one.
const fs = require("node:fs");
const path = require("node:path");
const vm = require("node:vm");

const bundle = process.argv[2];

class FileRequest {
  open(method, name) {
    this.response = fs.readFileSync(path.join(path.dirname(bundle), name));
  }
  send() {}
}

const worker = {
  console: new console.Console(process.stderr),
  location: { href: "http://localhost/" },
  WorkerGlobalScope: class {},
  XMLHttpRequest: FileRequest,
  ...{ Uint8Array, TextDecoder, URL, crypto, performance, setTimeout },
};
worker.self = worker;
vm.runInNewContext(fs.readFileSync(bundle, "utf8"), worker);

// The engine finishes starting in a promise's callback.
setImmediate(() => {
  const port = { postMessage: (reply) => process.stdout.write(reply) };
  worker.onmessage({ data: port });
  port.onmessage({ data: fs.readFileSync(0) });
});
