// Before a job starts: which engine each pass will use, why, and the memory.

import { call } from "./api.js";
import { $, bytes, html, tint } from "./dom.js";
import { inPageTerms } from "./messages.js";
import { blank } from "./pictures.js";
import { formBody } from "./request.js";
import * as settings from "./settings.js";

const PAUSE = 200; // milliseconds after the last key
const PARTS = { Weights: tint(0), Compute: tint(1), Conditioning: tint(2), Reserve: { "--tint": "var(--edge)" } };
let asking, timer, listener;

const showNotes = (notes) => $("notes").replaceChildren(...notes.map((note) => html("li", {}, inPageTerms(note))));

function summarise(text, isProblem = false) {
  $("forecast").textContent = text;
  $("forecast").classList.toggle("problem", isProblem);
}

export async function refresh() {
  asking?.abort();
  const { signal } = (asking = new AbortController());
  try {
    const body = formBody(blank);
    const explained = await call("impasto/v1/explain", body, signal);
    $("passes").replaceChildren(...explained.passes.map(pass));
    $("device").textContent = `${explained.precision} on ${explained.device}`;
    showNotes(explained.notes);
    listener(explained);
    const usage = await call("impasto/v1/memory", body, signal);
    const passes = explained.passes.map(({ width, height, engine }) => `${width} × ${height} on ${engine ?? "default kernels"}`);
    showMemory(usage);
    summarise(`${passes.join(", then ")} · ${bytes(usage.total_bytes)}`);
  } catch (error) {
    if (signal.aborted) return;
    const text = inPageTerms(error.message);
    summarise(text, true);
    $("passes").replaceChildren(html("p", { class: "problem" }, text));
    $("memory").replaceChildren();
    showNotes([]);
  }
}

function pass({ width, height, engine, candidates, images_per_call }, index) {
  const others = candidates.filter((candidate) => candidate.name !== engine);
  const miss = others.length ? "no engine covers this size" : "no engine is built";
  const why = engine ? candidates[0].reason : miss; // the winner comes first
  const split = images_per_call < settings.fields.batch_size.value && `; ${images_per_call} at a time`;
  const reasons = others.map(({ name, reason }) => html("li", {}, html("b", {}, name), `: ${reason}`));
  const reason = [why[0].toUpperCase() + why.slice(1), split];
  return html(
    "div",
    {},
    html("p", {}, `Pass ${index + 1} · ${width} × ${height} `, html("span", { class: "tag" }, engine ?? "default kernels")),
    others.length
      ? html("details", { class: "quiet" }, html("summary", { title: "Why not the others" }, reason), html("ul", {}, reasons))
      : html("p", { class: "quiet" }, reason),
  );
}

function showMemory(usage) {
  const parts = Object.entries(PARTS).map(([name, style]) => ({ name, style, size: usage[`${name.toLowerCase()}_bytes`] }));
  const used = parts.filter(({ size }) => size);
  $("memory").replaceChildren(
    html("p", { class: "total" }, bytes(usage.total_bytes)),
    html("div", { class: "bar" }, used.map(({ size, style }) => html("span", { style: { ...style, flex: size } }))),
    html("ul", { class: "legend quiet" }, used.map(({ name, size, style }) => html("li", { style }, `${name} ${bytes(size)}`))),
  );
}

/** `onExplained` gets each new explanation. */
export function start(onExplained) {
  listener = onExplained;
  settings.onChange(() => {
    clearTimeout(timer);
    timer = setTimeout(refresh, PAUSE);
  });
}
