// Prints one output of a repo as transformers.js computes it: node THIS FOLDER node|wasm OUTPUT TEXTS_AS_JSON
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { pathToFileURL } from "node:url";

const [folder, backend, output, texts] = process.argv.slice(2);
const installed = (path) => new URL(`node_modules/${path}`, import.meta.url);
const fetched = [];
const server = createServer(async (request, response) => {
  fetched.push(request.url);
  const bytes = await readFile(folder + request.url.replace("/repo", "")).catch(() => null);
  response.writeHead(bytes ? 200 : 404, { "content-length": bytes?.length ?? 0 }).end(bytes);
});

// The browser's bundle takes the WebAssembly back end unless it sees Node's `process`. It fetches from this server.
async function asInABrowser() {
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  const [own, release] = [process, process.release];
  Object.defineProperty(own, "release", { value: {}, configurable: true });
  const library = await import(installed("@huggingface/transformers/dist/transformers.js"));
  Object.defineProperty(own, "release", { value: release });
  const { env } = library;
  Object.assign(env, { allowLocalModels: false, useWasmCache: false, remotePathTemplate: "{model}/" });
  env.remoteHost = `http://127.0.0.1:${server.address().port}/`;
  const runtime = installed("onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify");
  const wasmBinary = await readFile(new URL(`${runtime}.wasm`));
  Object.assign(env.backends.onnx.wasm, { numThreads: 1, wasmBinary, wasmPaths: { mjs: `${runtime}.mjs` } });
  return library;
}

const { AutoModel, AutoTokenizer, env } = await (backend === "wasm" ? asInABrowser() : import("@huggingface/transformers"));
env.allowRemoteModels = backend === "wasm";
const id = backend === "wasm" ? "repo" : folder;
const [tokenizer, model] = [await AutoTokenizer.from_pretrained(id), await AutoModel.from_pretrained(id)];
const outputs = await model(tokenizer(JSON.parse(texts), { padding: true, truncation: true }));
console.log(JSON.stringify({ values: outputs[output].tolist(), fetched }));
server.close();
