// Asks the server for figures.

// Longer than `kvq admin` waits for an engine, so that its own error arrives.
const TIMEOUT_SECONDS = 12;

// A browser's own messages, such as "Failed to fetch", name no cause.
const CAUSES = {
  TimeoutError: "the server is not answering",
  AbortError: "the server is not answering",
  TypeError: "the server cannot be reached",
  SyntaxError: "the reply is not kvq's",
};

function rethrowWithCause(error) {
  throw error.name in CAUSES ? new Error(CAUSES[error.name]) : error;
}

// The key lives only in this variable, and goes only to this server.
let key = "";

async function get(route, signal) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(`v1/kvq/${route}`, { headers, signal, cache: "no-store" });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  // As FastAPI, vLLM, SGLang and SGLang's key check each spell it.
  const causes = [body?.detail, body?.error?.message, body?.message, body?.error];
  const cause = causes.find((one) => one && typeof one === "string") ?? `HTTP ${reply.status}`;
  throw Object.assign(new Error(cause), { needsKey: [401, 403].includes(reply.status) });
}

const getProfile = () => get("profile").then((reply) => reply.blob()).catch(rethrowWithCause);

async function getFigures() {
  const signal = AbortSignal.timeout(1000 * TIMEOUT_SECONDS);
  const getJson = async (route) => (await get(route, signal)).json();
  const [status, scales] = await Promise.all(["status", "scales"].map(getJson)).catch(rethrowWithCause);
  if (!status?.layers || !scales?.layers) throw new Error(CAUSES.SyntaxError);
  return { status, layers: scales.layers };
}
