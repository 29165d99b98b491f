// Calls to the server. Paths are relative, so the page also works behind a proxy's prefix.

/** An error that goes away when the server is back. */
export class Unavailable extends Error {}

const unreachable = () => new Unavailable("The server does not answer. Is it still running?");
const refused = (status, text) => Object.assign(new (status > 501 && status < 505 ? Unavailable : Error)(text), { status });

/** The full address of a path, without the password that the page's may hold, which fetch refuses. */
export const address = (path) => new URL(path.replace(/^\//, ""), location.origin + location.pathname).href;

export async function send(path, body, options) {
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(address(path), { ...post, ...options }).catch((error) => {
    throw options?.signal?.aborted ? error : unreachable();
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  throw refused(response.status, refusal.detail ?? `The server answered with status ${response.status}.`);
}

export const call = async (path, body, signal) => (await send(path, body, { signal })).json();
export const remove = async (path) => (await send(path, null, { method: "DELETE", keepalive: true })).json();

/** Yields events until the last. Aborting the signal hangs up. */
export async function* follow(path, body, signal) {
  const reader = (await send(path, body, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw unreachable();
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      if (event.type === "error") throw refused(event.status, event.text);
      yield event;
      if (event.type === "done") return;
    }
  }
}
