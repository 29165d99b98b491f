// Width by height: each engine's range and best size, and the passes of the current request.

import { svg, tint } from "./dom.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [48, 392, 12, 356];
const MOST_LINES = 7;

export function drawMap(root, engines, passes) {
  const sides = [...engines.flatMap((e) => [e.width.max, e.height.max]), ...passes.flatMap((p) => [p.width, p.height])];
  const largest = Math.max(64, ...sides);
  const step = 2 ** Math.ceil(Math.log2(largest / (MOST_LINES - 1)));
  const lines = Math.floor(largest / step) + 1;
  const x = (width) => LEFT + ((RIGHT - LEFT) * width) / (lines * step);
  const y = (height) => BOTTOM - ((BOTTOM - TOP) * height) / (lines * step);

  const grid = Array.from({ length: lines + 1 }, (_, index) => index * step).flatMap((at) => [
    svg("path", { class: "grid", d: `M${x(at)} ${TOP}V${BOTTOM}M${LEFT} ${y(at)}H${RIGHT}` }),
    ...(at && at < lines * step
      ? [
          svg("text", { x: x(at), y: BOTTOM + 16, "text-anchor": "middle" }, at),
          svg("text", { x: LEFT - 6, y: y(at) + 4, "text-anchor": "end" }, at),
        ]
      : []),
  ]);

  const ranges = engines.map(({ name, width, height }, index) => {
    const [left, right, top, bottom] = [x(width.min), x(width.max), y(height.max), y(height.min)];
    const above = engines.slice(0, index).filter((e) => e.width.max === width.max && e.height.max === height.max).length;
    return svg(
      "g",
      { style: tint(index) },
      svg("path", { class: "range", d: `M${left} ${top}H${right}V${bottom}H${left}Z` }),
      svg("circle", { class: "best", cx: x(width.opt), cy: y(height.opt), r: 4 }),
      svg("text", { class: "name", x: right - 8, y: top - 7 - 13 * above, "text-anchor": "end" }, name),
    );
  });

  const crosses = passes.map(({ width, height }, index) =>
    svg(
      "path",
      { class: "request", d: `M${x(width) - 8} ${y(height) - 8}l16 16m0 -16l-16 16` },
      svg("title", {}, `Pass ${index + 1}: ${width} × ${height}`),
    ),
  );

  root.replaceChildren(
    ...grid,
    svg("text", { x: (LEFT + RIGHT) / 2, y: BOTTOM + 36, "text-anchor": "middle" }, "Width"),
    svg("text", { transform: `translate(10 ${(TOP + BOTTOM) / 2}) rotate(-90)`, "text-anchor": "middle" }, "Height"),
    ...ranges,
    ...crosses,
  );
  const request = passes.map(({ width, height }) => `${width} by ${height}`).join(", then ");
  root.setAttribute("aria-label", `The ranges of ${engines.length} engines. The current request is ${request}.`);
}
