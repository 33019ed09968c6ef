// Draws page.html from the JSON that page.cpp puts in it. Names come from users' files, so they are only ever
// inserted as text nodes. The summary's times are in milliseconds, and the charts' times in microseconds.
"use strict";
const $ = id => document.getElementById(id);
const {summary, flame, memory, comparison} = JSON.parse($("data").textContent);

// Building elements.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const svgText = (text, x, y, anchor) => svg("text", {x, y, "text-anchor": anchor}, text);
const chart = (name, width, height, ...children) =>
  svg("svg", {width, height, role: "img", "aria-label": name}, ...children);

// Formatting values.

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const digits = x => String(Number(x.toPrecision(3)));

// Formats an amount in powers of 1000, such as "1.5 MB".
function amount(x, unit) {
  const power = clamp(Math.floor(Math.log10(Math.abs(x) || 1) / 3), 0, 5);
  return `${digits(x / 1000 ** power)} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}

function time(ms) {
  if (Math.abs(ms) >= 1000) return `${digits(ms / 1000)} s`;
  if (Math.abs(ms) >= 1 || !ms) return `${digits(ms)} ms`;
  return `${digits(ms * 1000)} µs`;
}

const percent = x => Number.isFinite(x) ? `${(100 * x).toFixed(Math.abs(x) < 0.1 ? 1 : 0)}%` : "";
const label = row => row.fuses ? `${row.name} [${row.fuses}]` : row.name;
// Removes the folders from a frame such as "src/model.py(12): forward".
const baseName = source => source.replace(/^.*[/\\](?=[^/\\]*\(\d+\))/, "");

// Shows a tooltip while the pointer is over `node`. `lines` returns its lines, of which empty ones are skipped.
function withTooltip(node, lines) {
  const tip = $("tip");
  node.onpointermove = event => {
    tip.textContent = lines().filter(Boolean).join("\n");
    tip.hidden = false;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.max(0, Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4))}px`;
  };
  node.onpointerleave = () => { tip.hidden = true; };
  return node;
}

// Returns a tooltip's lines for work that took `ms`, at that share of the roofline.
function describeCost({flops, bytes}, ms, share) {
  const rate = (x, unit) => x > 0 && `${amount(x, unit)}, at ${amount(x / ms * 1000, unit + "/s")}`;
  return [rate(flops, "FLOP"), rate(bytes, "B"), share > 0 && `${percent(share)} of the machine's limit`];
}

// Builds a table that a click on a heading sorts. Each column is [title, value, show]. value(row) returns a cell's
// value, and show(value) formats a number. A column without `show` holds text.
function table(rows, columns, sortedBy = -1) {
  const sorted = [...rows];
  if (sortedBy >= 0) {
    const [, value, show] = columns[sortedBy];
    const largestFirst = (a, b) => (value(b) || 0) - (value(a) || 0);
    const alphabetical = (a, b) => value(a).localeCompare(value(b));
    sorted.sort(show ? largestFirst : alphabetical);
  }
  const headings = columns.map(([title, , show], i) => {
    const button = html("button", {}, title + (i === sortedBy ? " ▾" : ""));
    button.onclick = () => element.replaceWith(table(rows, columns, i));
    return html("th", {class: show ? "" : "text"}, button);
  });
  const cells = row => columns.map(
    ([, value, show]) => html("td", {class: show ? "" : "text"}, show ? show(value(row)) : value(row)));
  const head = html("thead", {}, html("tr", {}, headings));
  const body = html("tbody", {}, sorted.map(row => html("tr", {}, cells(row))));
  const element = html("table", {}, head, body);
  return element;
}

// Returns about `count` round numbers from `low` to `high`.
function ticks(low, high, count) {
  const roughStep = (high - low) / count || 1;
  const decade = 10 ** Math.floor(Math.log10(roughStep));
  const step = decade * [1, 2, 5, 10].find(factor => decade * factor >= roughStep);
  const first = Math.ceil(low / step);
  return Array.from({length: Math.floor(high / step) - first + 1}, (_, i) => (first + i) * step);
}

// Returns the grid lines and labels of a plot area. Each tick is [position in pixels, text].
function axes(area, xTicks, yTicks) {
  const gridLine = (x1, x2, y1, y2) => svg("line", {class: "grid", x1, x2, y1, y2});
  return [
    ...xTicks.flatMap(([x, text]) => [gridLine(x, x, area.top, area.bottom), svgText(text, x, area.bottom + 14, "middle")]),
    ...yTicks.flatMap(([y, text]) => [gridLine(area.left, area.right, y, y), svgText(text, area.left - 6, y + 4, "end")]),
  ];
}

// The headline figures, the advice and the comparison.

function drawHeadline() {
  document.title = `Profile of ${summary.title}`;
  $("title").textContent = `Profile of ${summary.title}`;
  const machine = summary.machine;
  const leastMs = summary.operators.reduce((total, row) => total + row.counted_ms * row.share_of_limit, 0);
  const facts = [[time(summary.wall_ms), summary.runs > 1 ? `a run, the mean of ${summary.runs}` : "in all"]];
  if (summary.flops > 0) facts.push([amount(summary.flops / summary.wall_ms * 1000, "FLOP/s"), "in matmuls"]);
  if (machine) facts.push([percent(leastMs / summary.wall_ms), "of the machine's limit"]);
  if (memory) facts.push([amount(summary.peak_bytes, "B"), "at the peak"]);
  if (machine) {
    const peak = amount(machine.flops_per_second.float32, "FLOP/s");
    const bandwidth = amount(machine.bandwidth.at(-1).bytes_per_second, "B/s");
    facts.push([`${peak}, ${bandwidth}`, `the machine, on ${machine.threads} thread${machine.threads > 1 ? "s" : ""}`]);
  }
  $("facts").append(...facts.map(([value, name]) => html("div", {}, html("b", {}, value), name)));
  $("dropped").textContent = summary.dropped;
}

function drawAdvice() {
  for (const {text, saving_ms} of summary.advice) {
    // Text between backticks is code.
    const parts = text.split("`").map((part, i) => i % 2 ? html("code", {}, part) : part);
    $("advice").append(html("li", {}, html("b", {}, `Up to ${percent(saving_ms / summary.wall_ms)}. `), parts));
  }
  if (!summary.advice.length) $("advice").replaceWith(html("p", {}, "No change that Taper knows of would save 3%."));
}

function drawComparison() {
  const {before, after, before_ms, after_ms} = comparison;
  $("comparison").hidden = false;
  $("compared").textContent = `Before: ${before}, ${time(before_ms)} a run. After: ${after}, ${time(after_ms)} a run.`;
  const change = ms => html("span", {class: ms > 0 ? "worse" : "better"}, (ms > 0 ? "+" : "") + time(ms));
  const changeTable = (title, rows) => table(rows, [
    [title, row => row.name],
    ["Before", row => row.before_ms, time],
    ["After", row => row.after_ms, time],
    ["Change", row => row.after_ms - row.before_ms, change],
  ]);
  $("operator-changes").append(changeTable("Operator", comparison.operators));
  $("module-changes").append(changeTable("Module", comparison.modules));
}

// The flame chart.

// Returns the leading parts of the path that all the modules share, at most 16 of them.
function commonPath(modules) {
  const [first = [], ...others] = modules.filter(Boolean).map(name => name.split("."));
  const differs = first.findIndex((part, i) => others.some(other => other[i] !== part));
  return first.slice(0, Math.min(differs < 0 ? first.length : differs, 16));
}

// Gives each event a box and a row, with each thread below the previous one. Modules are not events, so consecutive
// kernels of one module get an extra box for that module above them.
function layOutFlame() {
  const colours = {range: "range", compilation: "compile", operator: "other", kernel: "other"};
  const boxes = [];
  const eventBoxes = [];
  const latestModuleBoxes = new Map();  // By parent event, the module boxes above its latest child.
  const threadDepths = new Map();
  for (const [infoIndex, parent, start, length, thread, leastUs, flops, bytes] of flame.events) {
    const info = flame.infos[infoIndex];
    const parentBox = eventBoxes[parent];
    const end = start + length;
    let depth = parentBox ? parentBox.depth + 1 : 0;
    const path = parentBox?.info.modules.length ? [] : commonPath(info.modules);
    const previous = latestModuleBoxes.get(parent) || [];
    const moduleBoxes = [];
    for (const [i, part] of path.entries()) {
      const continues = previous[i]?.text === part && (i === 0 || previous[i - 1] === moduleBoxes[i - 1]);
      if (continues) {
        moduleBoxes.push(previous[i]);
      } else {
        moduleBoxes.push({text: part, module: path.slice(0, i + 1).join("."), start, depth, thread});
        boxes.push(moduleBoxes[i]);
      }
      moduleBoxes[i].end = end;
      ++depth;
    }
    latestModuleBoxes.set(parent, moduleBoxes);
    const text = info.fuses || info.name.replace(/^(aten|taper|autograd::engine::evaluate_function):+ ?/, "");
    const colour = info.is_matmul || flops > 0 ? "matmul" : colours[info.kind];
    const box = {text, info, start, end, depth, thread, leastUs, flops, bytes, colour};
    eventBoxes.push(box);
    boxes.push(box);
    threadDepths.set(thread, Math.max(threadDepths.get(thread) || 0, depth + 1));
  }
  const firstRows = new Map();
  let rows = 0;
  for (const [thread, depth] of threadDepths) {
    firstRows.set(thread, rows);
    rows += depth + 0.5;
  }
  for (const box of boxes) box.row = firstRows.get(box.thread) + box.depth;
  return {boxes, rows};
}

const flameLayout = layOutFlame();
let zoom = [0, flame.length];

function zoomFlame(from, to) {
  zoom = [from, to];
  drawFlame();
}

function describeBox(box) {
  const ms = (box.end - box.start) / 1000;
  const info = box.info;
  if (!info) return [box.module, time(ms)];
  const cost = describeCost(box, ms, box.leastUs / 1000 / ms);
  return [label(info), time(ms), info.modules.join(" "), info.source, info.shapes, ...cost];
}

function drawFlame() {
  const rowHeight = 18;
  const characterWidth = 6.3;
  const [from, to] = zoom;
  const width = $("flame").clientWidth - 16;
  const bottom = flameLayout.rows * rowHeight;
  const x = us => (clamp(us, from, to) - from) / (to - from || 1) * width;
  const xTicks = ticks(0, to - from, width / 110).map(us => [x(from + us), time(us / 1000)]);
  const parts = axes({top: 0, bottom}, xTicks.filter(([at]) => at > 0 && at < width - 24), []);
  for (const box of flameLayout.boxes) {
    const left = x(box.start);
    const top = box.row * rowHeight;
    const length = x(box.end) - left;
    if (length < 0.3) continue;
    const colour = `var(--${box.colour || "frame"})`;
    const rect = svg("rect", {x: left, y: top, width: length, height: rowHeight - 1, fill: colour});
    rect.onclick = () => {
      $("tip").hidden = true;
      zoomFlame(box.start, box.end);
    };
    parts.push(withTooltip(rect, () => describeBox(box)));
    const maxCharacters = Math.floor((length - 4) / characterWidth);
    if (maxCharacters < 3) continue;
    const text = box.text.length > maxCharacters ? box.text.slice(0, maxCharacters - 1) + "…" : box.text;
    parts.push(svg("text", {class: "label", x: left + 3, y: top + 12}, text));
  }
  $("flame").replaceChildren(chart("Flame chart", width, bottom + 20, parts));
  $("unzoom").hidden = from === 0 && to === flame.length;
  $("flame-note").textContent = (summary.runs > 1 ? "The run of median length." : "The whole profile.") +
                                (flame.left_out ? ` Its ${flame.left_out} shortest events are left out.` : "");
}

// The roofline plot: each kernel's FLOP rate against its arithmetic intensity, on logarithmic axes.

// Returns the exponents of 10 between which an axis shows `values`, and at least the range from `low` to `high`.
function logRange(values, low, high) {
  return [Math.floor(Math.log10(Math.min(low, ...values))), Math.log10(Math.max(high, ...values)) + 0.25];
}

const powersOfTen = (low, high) => Array.from({length: Math.floor(high) - low + 1}, (_, i) => 10 ** (low + i));

function drawRoofline() {
  const machine = summary.machine;
  const kernels = summary.kernels.filter(kernel => kernel.flops > 0 && kernel.bytes > 0);
  if (!machine || !kernels.length) {
    $("roofline-note").textContent = machine ? "The profile has no matmuls." : "This plot needs with_flops=True.";
    return;
  }
  if (kernels.some(kernel => kernel.name.includes("winograd"))) {
    $("winograd").textContent =
      "A Winograd convolution is counted as a direct one, so it can lie above the roof and pass 100% of the limit.";
  }
  const width = $("roofline").clientWidth;
  const area = {left: 84, right: width - 14, top: 10, bottom: 300};
  const intensity = kernel => kernel.flops / kernel.bytes;
  const rate = kernel => kernel.flops / kernel.counted_ms * 1000;
  const peaks = machine.flops_per_second;
  const [x0, x1] = logRange(kernels.map(intensity), 1, 100);
  const [y0, y1] = logRange(kernels.map(rate), peaks.float32 / 10, Math.max(...Object.values(peaks)));
  const x = value => area.left + (Math.log10(value) - x0) / (x1 - x0) * (area.right - area.left);
  const y = value => area.bottom - (Math.log10(value) - y0) / (y1 - y0) * (area.bottom - area.top);
  const xTicks = powersOfTen(x0, x1).map(value => [x(value), digits(value)]);
  const yTicks = powersOfTen(y0, y1).map(value => [y(value), amount(value, "FLOP/s")]);
  const parts = axes(area, xTicks, yTicks);
  parts.push(svgText("FLOPs for each byte moved", (area.left + area.right) / 2, area.bottom + 30, "middle"));

  // Draws a roof, which rises with the bandwidth up to its ridge point, and is flat from there. Returns the
  // intensity at which the roof enters the plot.
  const addRoof = (className, bandwidth, peak) => {
    const first = Math.max(10 ** x0, 10 ** y0 / bandwidth);
    const ridge = clamp(peak / bandwidth, first, 10 ** x1);
    const points = [first, ridge, 10 ** x1].map(value => `${x(value)},${y(Math.min(peak, value * bandwidth))}`);
    parts.push(svg("polyline", {class: className, points: points.join(" ")}));
    return first;
  };
  const memoryBandwidth = machine.bandwidth.at(-1).bytes_per_second;
  const cacheBandwidth = machine.bandwidth[0].bytes_per_second;
  const memoryStart = addRoof("roof", memoryBandwidth, peaks.float32);
  const cacheStart = addRoof("roof lesser", cacheBandwidth, peaks.float32);
  const cacheStartRate = Math.min(cacheStart * cacheBandwidth, peaks.float32);
  parts.push(svgText("from memory", x(memoryStart) + 22, y(memoryStart * memoryBandwidth) - 4, "start"));
  parts.push(svgText("from cache", x(cacheStart) + 6, y(cacheStartRate) + 13, "start"));

  // A low-precision type gets a roof of its own if its peak is well above float32's, and apart from the others.
  const drawnPeaks = [];
  for (const type of ["float32", "int8", "bfloat16"]) {
    const peak = peaks[type];
    const isCrowded = drawnPeaks.some(other => peak < other * 1.25 && peak > other / 1.25);
    if (isCrowded || peak < peaks.float32) continue;
    if (drawnPeaks.length) addRoof("roof lesser", memoryBandwidth, peak);
    parts.push(svgText(type, Math.min(x(peak / memoryBandwidth), area.right) - 4, y(peak) - 5, "end"));
    drawnPeaks.push(peak);
  }

  const longestMs = kernels[0].total_ms;
  for (const kernel of kernels) {
    const radius = Math.max(2.5, 9 * Math.sqrt(kernel.total_ms / longestMs));
    const circle = svg("circle", {
      cx: x(intensity(kernel)), cy: y(rate(kernel)), r: radius, fill: "var(--accent)", "fill-opacity": 0.4,
    });
    parts.push(withTooltip(circle, () => [
      label(kernel), time(kernel.total_ms), kernel.modules?.join(" "), kernel.source, kernel.shapes,
      ...describeCost(kernel, kernel.counted_ms, kernel.share_of_limit),
    ]));
  }
  $("roofline").replaceChildren(chart("Roofline plot", width, area.bottom + 36, parts));
}

// The memory chart and the tables.

function drawMemory() {
  if (!memory) {
    $("memory-note").textContent = "No allocation was recorded. This chart needs profile_memory=True.";
    return;
  }
  const width = $("memory").clientWidth;
  const area = {left: 60, right: width - 24, top: 18, bottom: 152};
  const peak = summary.peak_bytes;
  const x = us => area.left + us / (memory.length || 1) * (area.right - area.left);
  const y = bytes => area.bottom - bytes / peak * (area.bottom - area.top);
  const xTicks = ticks(0, memory.length, width / 110).map(us => [x(us), time(us / 1000)]);
  const yTicks = ticks(0, peak, 4).map(bytes => [y(bytes), amount(bytes, "B")]);
  const steps = memory.points.map(([us, highest, last]) => `H${x(us)}V${y(highest)}V${y(last)}`).join("");
  const peakX = x(memory.peak_time);
  const isOnLeft = peakX < (area.left + area.right) / 2;
  $("memory").replaceChildren(chart(
    "Memory over time", width, area.bottom + 24,
    axes(area, xTicks, yTicks),
    svg("path", {class: "area", d: `M${area.left},${area.bottom}${steps}H${area.right}V${area.bottom}Z`}),
    svg("circle", {cx: peakX, cy: y(peak), r: 4, fill: "var(--worse)"}),
    svgText(`peak ${amount(peak, "B")}`, peakX + (isOnLeft ? 8 : -8), y(peak) - 5, isOnLeft ? "start" : "end")));
  $("alive").replaceChildren(table(summary.alive_at_peak.slice(0, 500), [
    ["Alive at the peak", row => [row.name, row.module, row.shapes].filter(Boolean).join(" · ")],
    ["Count", row => row.count, String],
    ["Size", row => row.bytes, bytes => amount(bytes, "B")],
  ]));
}

function drawTables() {
  const amountOrBlank = unit => x => x > 0 ? amount(x, unit) : "";
  const numberColumns = (timeTitle, timeField) => [
    [timeTitle, row => row[timeField], time],
    ["Share", row => row[timeField] / summary.wall_ms, percent],
    ["Calls", row => row.calls, digits],
    ["FLOPs", row => row.flops, amountOrBlank("")],
    ["Moved", row => row.bytes, amountOrBlank("B")],
    ["Of limit", row => row.share_of_limit, percent],
  ];
  const tabs = [
    ["By operator", summary.operators, [["Operator", label], ...numberColumns("Self", "self_ms")]],
    ["By module", summary.modules,
     [["Module", row => row.name], ["Self", row => row.self_ms, time], ...numberColumns("Total", "total_ms")]],
    ["By source line", summary.sources,
     [["Source line", row => baseName(row.name)], ...numberColumns("Self", "self_ms")]],
    ["By kernel", summary.kernels,
     [["Kernel", label], ["Modules", row => row.modules?.join(" ") || ""], ["Shapes", row => row.shapes || ""],
      ...numberColumns("Time", "total_ms")]],
  ];
  for (const [title, rows, columns] of tabs) {
    if (!rows.length) continue;
    const button = html("button", {}, title);
    button.onclick = () => {
      for (const other of $("tabs").children) other.setAttribute("aria-pressed", other === button);
      $("table").replaceChildren(table(rows, columns));
    };
    $("tabs").append(button);
  }
  $("tabs").firstChild?.click();
}

// The charts depend on the window's width, so they are drawn again when it changes.
function drawCharts() {
  drawFlame();
  drawRoofline();
  drawMemory();
}

drawHeadline();
drawAdvice();
if (comparison) drawComparison();
drawTables();
drawCharts();
$("unzoom").onclick = () => zoomFlame(0, flame.length);
addEventListener("resize", drawCharts);
