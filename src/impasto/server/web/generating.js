// One job, from the button to the gallery.

import { follow, pngBlob } from "./api.js";
import { $, reporting, setBusy } from "./dom.js";
import * as gallery from "./gallery.js";
import { showNotes } from "./plan.js";
import * as references from "./references.js";
import * as settings from "./settings.js";
import * as source from "./source.js";

let running;

async function generate(signal) {
  const body = { ...settings.request(), ...source.request(), ...references.request() };
  const began = performance.now();
  const notes = [];
  for await (const event of follow("impasto/v1/generate", body, signal)) {
    if (event.type === "progress") {
      $("progress").value = event.fraction;
      $("status").textContent = event.total > 1 ? `${event.task}, ${event.done} of ${event.total}` : event.task;
    } else if (event.type === "preview") {
      gallery.preview(`data:image/png;base64,${event.image}`);
    } else if (event.type === "note" && !/^Pass \d/.test(event.text)) { // the plan shows those
      notes.push(event.text);
      showNotes(notes);
    } else if (event.type === "picture") {
      const seed = event.parameters.split("\n").at(-1).match(/Seed: (\d+)/)[1]; // as text, to keep every digit
      const seconds = ((performance.now() - began) / 1000).toFixed(1);
      const caption = `Seed ${seed} · ${body.steps} steps · ${body.sampler_name} · ${seconds} s`;
      gallery.add({ blob: pngBlob(event.image), seed, prompt: body.prompt, caption });
    } else if (event.type === "done") {
      return event.interrupted;
    }
  }
}

async function submit() {
  const { signal } = (running = new AbortController());
  let stopped = false;
  setBusy($("run"), $("stop"), true);
  Object.assign($("progress"), { hidden: false, value: 0 });
  $("frame").scrollIntoView({ block: "nearest" });
  try {
    stopped = await generate(signal);
  } catch (error) {
    if (!(stopped = signal.aborted)) throw error;
  } finally {
    running = undefined;
    setBusy($("run"), $("stop"), false);
    $("progress").hidden = true;
    gallery.choose();
    if (stopped) $("status").textContent = "Stopped.";
  }
}

export function start() {
  settings.form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) reporting($("problem"), submit);
  });
  $("stop").addEventListener("click", () => running.abort());
  addEventListener("keydown", (event) => {
    if ($("generate-view").hidden) return;
    if (event.key === "Escape") running?.abort();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      settings.form.requestSubmit();
    }
  });
}
