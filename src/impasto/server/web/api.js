// Calls to the server. Paths are relative, so the page also works behind a proxy's prefix.

const UNREACHABLE = "The server does not answer. Is it still running?";

async function send(path, body, signal) {
  const url = new URL(path, location.origin + location.pathname); // fetch refuses an address that holds a password
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, { ...post, signal }).catch((error) => {
    throw signal?.aborted ? error : new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.detail ?? `The server answered with status ${response.status}.`);
}

export const call = async (path, body, signal) => (await send(path, body, signal)).json();

/** Yields a job's events until it is done. Aborting the signal hangs up, which stops the job. */
export async function* follow(path, body, signal) {
  const reader = (await send(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error(UNREACHABLE);
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      if (event.type === "error") throw new Error(event.text);
      yield event;
      if (event.type === "done") return;
    }
  }
}

export function pngBlob(base64) {
  const text = atob(base64);
  const data = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) data[at] = text.charCodeAt(at);
  return new Blob([data], { type: "image/png" });
}

export const dataUri = (blob) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("That file cannot be read."));
    reader.readAsDataURL(blob);
  });
