// The list of built engines, with pinning and removing.

import { call } from "./api.js";
import { $, bytes, html, tint } from "./dom.js";
import { drawMap } from "./map.js";
import { reporting } from "./messages.js";
import * as plan from "./plan.js";

const TARGET = ["architecture", "device", "precision"];
let engines = [];
let explained = { passes: [] };

export function mark(latest) {
  explained = latest;
  show();
}

export async function refresh() {
  engines = await call("impasto/v1/engines");
  show();
}

const span = ({ min, max }) => (min === max ? `${min}` : `${min}–${max}`);
const identity = (engine) => Object.fromEntries(["name", ...TARGET].map((key) => [key, engine[key]]));

function act(action, engine) {
  if (action === "remove" && !confirm(`Remove the engine ${engine.name}?`)) return;
  const change = async () => {
    engines = await call(`impasto/v1/engines/${action}`, identity(engine));
    show();
    await plan.refresh();
  };
  reporting(change, $("engine-problem"));
}

function show() {
  const list = $("engine-list");
  const focused = [...list.querySelectorAll("button")].indexOf(document.activeElement);
  const usable = engines.filter((engine) => TARGET.every((key) => engine[key] === explained[key]));
  const rows = [...usable.map(row), ...engines.filter((engine) => !usable.includes(engine)).map((engine) => row(engine))];
  list.replaceChildren(...(rows.length ? rows : [html("li", { class: "quiet" }, "None yet. Every size runs on default kernels.")]));
  list.querySelectorAll("button")[focused]?.focus();
  drawMap($("map"), usable, explained.passes);
}

/** Only an engine that the chosen model can use has an `index`, which gives it its colour on the map. */
function row(engine, index) {
  const usable = index !== undefined;
  const { name, width, height, batch, tokens } = engine;
  const passes = explained.passes.flatMap((pass, at) => (usable && pass.engine === name ? [`pass ${at + 1}`] : []));
  const tags = [...(engine.pinned ? ["pinned"] : []), ...passes].flatMap((text) => [" ", html("span", { class: "tag" }, text)]);
  const button = (label) =>
    html("button", { "aria-label": `${label} ${name}`, onclick: () => act(label.toLowerCase(), engine) }, label);
  return html(
    "li",
    {},
    html(
      "div",
      { class: "title" },
      html("span", { class: "swatch", style: usable ? tint(index) : {} }),
      html("p", {}, html("b", {}, name), tags),
      html("div", { class: "buttons" }, button(engine.pinned ? "Unpin" : "Pin"), button("Remove")),
    ),
    html("p", { class: "quiet" }, `${span(width)} × ${span(height)}, best at ${width.opt} × ${height.opt}`),
    html("p", { class: "quiet" }, `Batch ${span(batch)} · ${span(tokens)} tokens · ${bytes(engine.memory_bytes)}`),
    !usable && html("p", { class: "quiet" }, `For ${engine.architecture} in ${engine.precision} on ${engine.device}`),
  );
}
