// Draws page.html from its data. Names come from users' files, so they only ever become text nodes.
"use strict";
const $ = id => document.getElementById(id);
const {summary, flame, memory, comparison} = JSON.parse($("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const digits = x => String(Number(x.toPrecision(3)));
function amount(x, unit) {
  const power = Math.min(Math.max(Math.floor(Math.log10(Math.abs(x) || 1) / 3), 0), 5);
  return `${digits(x / 1000 ** power)} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}
const time = ms => Math.abs(ms) >= 1000 ? `${digits(ms / 1000)} s` : Math.abs(ms) >= 1 || !ms ? `${digits(ms)} ms`
                                                                                             : `${digits(ms * 1000)} µs`;
const percent = x => Number.isFinite(x) ? `${(100 * x).toFixed(Math.abs(x) < 0.1 ? 1 : 0)}%` : "";
const label = row => row.fuses ? `${row.name} [${row.fuses}]` : row.name;
const baseName = source => source.replace(/^.*[/\\](?=[^/\\]*\(\d+\))/, "");

function withTip(node, lines) {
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

function describeWork({flops, bytes}, ms, share) {
  const rate = (x, unit) => x > 0 && `${amount(x, unit)}, at ${amount(x / ms * 1000, unit + "/s")}`;
  return [rate(flops, "FLOP"), rate(bytes, "B"), share > 0 && `${percent(share)} of the machine's limit`];
}

// A column is [title, value of a row, text of a value]. One with no third entry holds text.
function table(rows, columns, sortedBy = -1) {
  const key = row => columns[sortedBy][1](row);
  const order = sortedBy < 0 ? rows : [...rows].sort(
    columns[sortedBy][2] ? (a, b) => (key(b) || 0) - (key(a) || 0) : (a, b) => key(a).localeCompare(key(b)));
  const head = columns.map(([title, , show], i) => {
    const button = html("button", {}, title + (i === sortedBy ? " ▾" : ""));
    button.onclick = () => made.replaceWith(table(rows, columns, i));
    return html("th", {class: show ? "" : "text"}, button);
  });
  const cells = row => columns.map(([, value, show]) => html("td", {class: show ? "" : "text"},
                                                             show ? show(value(row)) : value(row)));
  const made = html("table", {}, html("thead", {}, html("tr", {}, head)),
                    html("tbody", {}, order.map(row => html("tr", {}, cells(row)))));
  return made;
}

// Round numbers from `low` to `high`, about `count` of them.
function ticks(low, high, count) {
  const rough = (high - low) / count || 1, decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find(factor => decade * factor >= rough);
  const first = Math.ceil(low / step);
  return Array.from({length: Math.floor(high / step) - first + 1}, (_, i) => (first + i) * step);
}

// Each of `across` and `up` is a list of [position, text].
function axes(box, across, up) {
  return [
    ...across.flatMap(([x, text]) => [svg("line", {class: "grid", x1: x, x2: x, y1: box.top, y2: box.bottom}),
                                      svg("text", {x, y: box.bottom + 14, "text-anchor": "middle"}, text)]),
    ...up.flatMap(([y, text]) => [svg("line", {class: "grid", x1: box.left, x2: box.right, y1: y, y2: y}),
                                  svg("text", {x: box.left - 6, y: y + 4, "text-anchor": "end"}, text)]),
  ];
}

function drawHead() {
  $("title").textContent = document.title = `Profile of ${summary.title}`;
  const sum = field => summary.operators.reduce((total, row) => total + field(row), 0);
  const least = sum(row => row.counted_ms * row.share_of_limit), machine = summary.machine;
  const facts = [[time(summary.wall_ms), summary.runs > 1 ? `a run, the mean of ${summary.runs}` : "in all"]];
  if (summary.flops > 0) facts.push([amount(summary.flops / summary.wall_ms * 1000, "FLOP/s"), "of products"]);
  if (machine) facts.push([percent(least / summary.wall_ms), "of the machine's limit"]);
  if (memory) facts.push([amount(summary.peak_bytes, "B"), "at the peak"]);
  if (machine) {
    facts.push([`${amount(machine.flops_per_second.float32, "FLOP/s")}, ` +
                  amount(machine.bandwidth.at(-1).bytes_per_second, "B/s"),
                `the machine, on ${machine.threads} thread${machine.threads > 1 ? "s" : ""}`]);
  }
  $("facts").append(...facts.map(([value, name]) => html("div", {}, html("b", {}, value), name)));
  $("dropped").textContent = summary.dropped;
  for (const {text, saving_ms} of summary.advice) {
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
  for (const [id, title, rows] of [["operator-changes", "Operator", comparison.operators],
                                   ["module-changes", "Module", comparison.modules]]) {
    $(id).append(table(rows, [[title, r => r.name], ["Before", r => r.before_ms, time], ["After", r => r.after_ms, time],
                              ["Change", r => r.after_ms - r.before_ms, change]]));
  }
}

// The path that all of a kernel's modules share.
function commonPath(modules) {
  const [first = [], ...others] = modules.filter(Boolean).map(name => name.split("."));
  const differs = first.findIndex((part, i) => others.some(other => other[i] !== part));
  return first.slice(0, Math.min(differs < 0 ? first.length : differs, 16));
}

// The events as boxes in rows, a thread below another. A run of kernels in one module gets a box for that module.
function layOutFlame() {
  const colours = {range: "own", compilation: "compile", operator: "other", kernel: "other"};
  const boxes = [], events = [], open = new Map(), threads = new Map();
  for (const [index, parent, start, length, thread, least, flops, bytes] of flame.events) {
    const site = flame.sites[index], around = events[parent], end = start + length;
    let depth = around ? around.depth + 1 : 0;
    const path = around?.site.modules.length ? [] : commonPath(site.modules), before = open.get(parent) || [];
    const frames = [];
    for (const [i, part] of path.entries()) {
      const continues = before[i]?.text === part && (i === 0 || before[i - 1] === frames[i - 1]);
      frames.push(continues ? before[i] : {text: part, module: path.slice(0, i + 1).join("."), start, depth, thread});
      if (!continues) boxes.push(frames[i]);
      frames[i].end = end;
      ++depth;
    }
    open.set(parent, frames);
    const text = site.fuses || site.name.replace(/^(aten|taper|autograd::engine::evaluate_function):+ ?/, "");
    const colour = site.is_product || flops > 0 ? "product" : colours[site.kind];
    events.push({text, site, start, end, depth, thread, least, flops, bytes, colour});
    boxes.push(events.at(-1));
    threads.set(thread, Math.max(threads.get(thread) || 0, depth + 1));
  }
  let rows = 0;
  for (const [thread, depth] of threads) {
    threads.set(thread, rows);
    rows += depth + 0.5;
  }
  for (const box of boxes) box.row = threads.get(box.thread) + box.depth;
  return {boxes, rows};
}

const flameLayout = layOutFlame();
let zoom = [0, flame.length];

function drawFlame() {
  const [from, to] = zoom, row = 18, width = $("flame").clientWidth - 16, bottom = flameLayout.rows * row;
  const x = us => (Math.min(Math.max(us, from), to) - from) / (to - from || 1) * width;
  const marks = ticks(0, to - from, width / 110).map(us => [x(from + us), time(us / 1000)]);
  const parts = axes({top: 0, bottom}, marks.filter(([at]) => at > 0 && at < width - 24), []);
  for (const box of flameLayout.boxes) {
    const left = x(box.start), length = x(box.end) - left, ms = (box.end - box.start) / 1000, site = box.site;
    if (length < 0.3) continue;
    const rect = svg("rect", {x: left, y: box.row * row, width: length, height: row - 1, fill: `var(--${box.colour || "frame"})`});
    rect.onclick = () => { zoom = [box.start, box.end]; $("tip").hidden = true; drawFlame(); };
    parts.push(withTip(rect, () => site ? [label(site), time(ms), site.modules.join(" "), site.source, site.shapes,
                                           ...describeWork(box, ms, box.least / 1000 / ms)] : [box.module, time(ms)]));
    const fits = Math.floor((length - 4) / 6.3);
    if (fits < 3) continue;
    parts.push(svg("text", {class: "label", x: left + 3, y: box.row * row + 12},
                   box.text.length > fits ? box.text.slice(0, fits - 1) + "…" : box.text));
  }
  $("flame").replaceChildren(svg("svg", {width, height: bottom + 20, role: "img", "aria-label": "Flame chart"}, parts));
  $("unzoom").hidden = from === 0 && to === flame.length;
  $("flame-note").textContent = (summary.runs > 1 ? "The run of median length." : "The whole profile.") +
                                (flame.left_out ? ` Its ${flame.left_out} shortest events are left out.` : "");
}

function drawRoofline() {
  const machine = summary.machine, kernels = summary.kernels.filter(k => k.flops > 0 && k.bytes > 0);
  if (!machine || !kernels.length) {
    $("roofline-note").textContent = machine ? "Nothing multiplied matrices." : "It needs with_flops=True.";
    return;
  }
  if (kernels.some(k => k.name.includes("winograd")))
    $("winograd").textContent = "Winograd's method is counted as the direct one, so it can lie above, and pass 100% of the limit.";
  const width = $("roofline").clientWidth, box = {left: 84, right: width - 14, top: 10, bottom: 300};
  const intensity = k => k.flops / k.bytes, rate = k => k.flops / k.counted_ms * 1000;
  const peaks = machine.flops_per_second, decades = (values, low, high) =>
    [Math.floor(Math.log10(Math.min(low, ...values))), Math.log10(Math.max(high, ...values)) + 0.25];
  const [x0, x1] = decades(kernels.map(intensity), 1, 100);
  const [y0, y1] = decades(kernels.map(rate), peaks.float32 / 10, Math.max(...Object.values(peaks)));
  const x = v => box.left + (Math.log10(v) - x0) / (x1 - x0) * (box.right - box.left);
  const y = v => box.bottom - (Math.log10(v) - y0) / (y1 - y0) * (box.bottom - box.top);
  const powers = (low, high) => Array.from({length: Math.floor(high) - low + 1}, (_, i) => 10 ** (low + i));
  const parts = axes(box, powers(x0, x1).map(v => [x(v), digits(v)]), powers(y0, y1).map(v => [y(v), amount(v, "FLOP/s")]));
  parts.push(svg("text", {x: (box.left + box.right) / 2, y: box.bottom + 30, "text-anchor": "middle"}, "FLOPs for each byte moved"));
  const roof = (kind, bandwidth, peak) => {
    const first = Math.max(10 ** x0, 10 ** y0 / bandwidth), ridge = Math.min(Math.max(peak / bandwidth, first), 10 ** x1);
    const points = [first, ridge, 10 ** x1].map(v => `${x(v)},${y(Math.min(peak, v * bandwidth))}`);
    parts.push(svg("polyline", {class: kind, points: points.join(" ")}));
    return first;
  };
  const fromMemory = machine.bandwidth.at(-1).bytes_per_second, fromCache = machine.bandwidth[0].bytes_per_second;
  const name = (text, at, height, anchor) => parts.push(svg("text", {x: at, y: height, "text-anchor": anchor}, text));
  const start = roof("roof", fromMemory, peaks.float32), cached = roof("roof lesser", fromCache, peaks.float32);
  name("from memory", x(start) + 22, y(start * fromMemory) - 4, "start");
  name("from cache", x(cached) + 6, y(Math.min(cached * fromCache, peaks.float32)) + 13, "start");
  const drawn = [];
  for (const type of ["float32", "int8", "bfloat16"]) {
    if (drawn.some(other => peaks[type] < other * 1.25 && peaks[type] > other / 1.25) || peaks[type] < peaks.float32) continue;
    if (drawn.length) roof("roof lesser", fromMemory, peaks[type]);
    name(type, Math.min(x(peaks[type] / fromMemory), box.right) - 4, y(peaks[type]) - 5, "end");
    drawn.push(peaks[type]);
  }
  const longest = kernels[0].total_ms;
  for (const k of kernels) {
    const circle = svg("circle", {cx: x(intensity(k)), cy: y(rate(k)), r: Math.max(2.5, 9 * Math.sqrt(k.total_ms / longest)),
                                  fill: "var(--accent)", "fill-opacity": 0.4});
    parts.push(withTip(circle, () => [label(k), time(k.total_ms), k.modules?.join(" "), k.source, k.shapes,
                                      ...describeWork(k, k.counted_ms, k.share_of_limit)]));
  }
  $("roofline").replaceChildren(svg("svg", {width, height: box.bottom + 36, role: "img", "aria-label": "Roofline plot"}, parts));
}

function drawMemory() {
  if (!memory) {
    $("memory-note").textContent = "No allocation was recorded. It needs profile_memory=True.";
    return;
  }
  const width = $("memory").clientWidth, box = {left: 60, right: width - 24, top: 18, bottom: 152}, peak = summary.peak_bytes;
  const x = us => box.left + us / (memory.length || 1) * (box.right - box.left);
  const y = bytes => box.bottom - bytes / peak * (box.bottom - box.top);
  const steps = memory.points.map(([us, highest, last]) => `H${x(us)}V${y(highest)}V${y(last)}`).join("");
  const at = x(memory.peak_time), onLeft = at < (box.left + box.right) / 2;
  $("memory").replaceChildren(svg("svg", {width, height: box.bottom + 24, role: "img", "aria-label": "Memory over time"},
    axes(box, ticks(0, memory.length, width / 110).map(us => [x(us), time(us / 1000)]),
         ticks(0, peak, 4).map(bytes => [y(bytes), amount(bytes, "B")])),
    svg("path", {class: "area", d: `M${box.left},${box.bottom}${steps}H${box.right}V${box.bottom}Z`}),
    svg("circle", {cx: at, cy: y(peak), r: 4, fill: "var(--worse)"}),
    svg("text", {x: at + (onLeft ? 8 : -8), y: y(peak) - 5, "text-anchor": onLeft ? "start" : "end"}, `peak ${amount(peak, "B")}`)));
  $("alive").replaceChildren(table(summary.alive_at_peak.slice(0, 500), [
    ["Alive at the peak", r => [r.name, r.module, r.shapes].filter(Boolean).join(" · ")],
    ["Count", r => r.count, String], ["Size", r => r.bytes, bytes => amount(bytes, "B")]]));
}

function drawTables() {
  const some = unit => x => x > 0 ? amount(x, unit) : "";
  const numbers = (title, field) => [
    [title, r => r[field], time], ["Share", r => r[field] / summary.wall_ms, percent], ["Calls", r => r.calls, digits],
    ["FLOPs", r => r.flops, some("")], ["Moved", r => r.bytes, some("B")], ["Of limit", r => r.share_of_limit, percent]];
  const views = [
    ["By operator", summary.operators, [["Operator", label], ...numbers("Self", "self_ms")]],
    ["By module", summary.modules, [["Module", r => r.name], ["Self", r => r.self_ms, time], ...numbers("Total", "total_ms")]],
    ["By source line", summary.sources, [["Source line", r => baseName(r.name)], ...numbers("Self", "self_ms")]],
    ["By kernel", summary.kernels, [["Kernel", label], ["Modules", r => r.modules?.join(" ") || ""],
                                    ["Shapes", r => r.shapes || ""], ...numbers("Time", "total_ms")]],
  ];
  for (const [title, rows, columns] of views.filter(view => view[1].length)) {
    const button = html("button", {}, title);
    button.onclick = () => {
      for (const other of $("tabs").children) other.setAttribute("aria-pressed", other === button);
      $("table").replaceChildren(table(rows, columns));
    };
    $("tabs").append(button);
  }
  $("tabs").firstChild?.click();
}

function drawCharts() {
  drawFlame();
  drawRoofline();
  drawMemory();
}

drawHead();
if (comparison) drawComparison();
drawTables();
drawCharts();
$("unzoom").onclick = () => { zoom = [0, flame.length]; drawFlame(); };
addEventListener("resize", drawCharts);
