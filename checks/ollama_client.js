// Makes calls with Ollama's JavaScript client, and prints what each gives or throws.
// Arguments: the server's URL, and a JSON list of [method, request].
import { Ollama } from "ollama";

const [host, calls] = process.argv.slice(2);
const client = new Ollama({ host });

async function outcome(method, request) {
  try {
    const reply = await client[method](request);
    if (!request?.stream) return reply;
    const chunks = [];
    for await (const chunk of reply) chunks.push(chunk);
    return chunks;
  } catch (error) {
    return { thrown: error.message, status: error.status_code };
  }
}

const outcomes = [];
for (const [method, request] of JSON.parse(calls)) outcomes.push(await outcome(method, request));
console.log(JSON.stringify(outcomes));
