// Many checkpoints and profiles as one queue of builds.

import { follow } from "./api.js";
import { $, html, setBusy } from "./dom.js";

const form = $("build");
const boxes = (name) => [...form.querySelectorAll(`input[name=${name}]`)];
const ticked = (name) => boxes(name).filter((box) => box.checked).map((box) => box.value);
const log = (text, kind = "") => $("build-log").append(html("li", { class: kind }, text));
let running;

const tick = (name, value, more = {}, title = false) =>
  html("label", { class: "check", title }, html("input", { type: "checkbox", name, value, ...more }), value);

/** Returns a sentence on how it went. */
async function build(signal) {
  const profiles = form.elements.profiles.value.split("\n").filter((line) => line.trim());
  const body = { models: ticked("models"), presets: ticked("presets"), profiles };
  if (!body.models.length) throw new Error("Tick at least one checkpoint.");
  let [ready, failed] = [0, 0];
  for await (const event of follow("impasto/v1/builds", body, signal)) {
    if (event.type === "progress") {
      $("build-progress").value = event.fraction;
      $("build-status").textContent = event.task;
    } else if (event.type === "note") {
      log(event.text, event.text.startsWith("Cannot") ? "problem" : "");
    } else if (event.type === "engine") {
      ready++;
      log(`${event.name}: ${event.built ? `built in ${event.seconds.toFixed(1)} s` : "already built"}`);
    } else if (event.type === "failure") {
      failed++;
    }
  }
  return `${ready} ${ready === 1 ? "engine is" : "engines are"} ready${failed ? `; ${failed} failed` : ""}.`;
}

async function submit(onEnd) {
  const { signal } = (running = new AbortController());
  setBusy($("start-build"), $("stop-build"), true);
  Object.assign($("build-progress"), { hidden: false, value: 0 });
  $("build-log").replaceChildren();
  $("build-status").textContent = await build(signal).catch((error) => {
    if (signal.aborted) return "Stopped. The engines that were finished are kept.";
    log(error.message, "problem");
    return "The build did not finish.";
  });
  running = undefined;
  setBusy($("start-build"), $("stop-build"), false);
  $("build-progress").hidden = true;
  onEnd();
}

/** Lists the checkpoints, and the presets as they are for the model that is chosen. Ticks stay. */
export function list(info, models) {
  const chosen = { models: boxes("models").length ? ticked("models") : [info.model.name], presets: ticked("presets") };
  const box = (name, value, title) => tick(name, value, { checked: chosen[name].includes(value) }, title);
  const focused = [...form.elements].indexOf(document.activeElement);
  $("build-models").replaceChildren(...models.map((name) => box("models", name)));
  $("build-presets").replaceChildren(...Object.entries(info.presets).map(([name, ranges]) => box("presets", name, ranges.join("\n"))));
  $("all-models-label").hidden = models.length < 2;
  form.elements[focused]?.focus();
}

export function start(onEnd) {
  form.addEventListener("change", ({ target }) => {
    if (target === $("all-models")) for (const box of boxes("models")) box.checked = target.checked;
    $("all-models").checked = ticked("models").length === boxes("models").length;
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) submit(onEnd);
  });
  $("stop-build").addEventListener("click", () => running.abort());
  addEventListener("beforeunload", (event) => running && event.preventDefault()); // leaving would stop the queue
}
