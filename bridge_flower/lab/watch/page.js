// Draws view.json. Its strings only ever become text nodes, and the CSP forbids any other way.

import { placeLabels } from "./labels.js";

const POLL_MS = 1000, TIMEOUT_MS = 30000;
const byId = (id) => document.getElementById(id);
let drawn = null, chosen = null;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null) element.setAttribute(name, value);
  }
  for (const child of children.flat()) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, so that a selection or a tooltip outlives the update.
function update(element, children) {
  children.forEach((fresh, i) => {
    const present = element.childNodes[i];
    if (!present) element.append(fresh);
    else if (present.nodeName !== fresh.nodeName) present.replaceWith(fresh);
    else if (present.isEqualNode(fresh)) return;
    else if (present instanceof Text) present.data = fresh.data;
    else {
      for (const name of present.getAttributeNames()) {
        if (!fresh.hasAttribute(name)) present.removeAttribute(name);
      }
      for (const { name, value } of fresh.attributes) present.setAttribute(name, value);
      update(present, [...fresh.childNodes]);
    }
  });
  while (element.childNodes.length > children.length) element.lastChild.remove();
}
const replace = (id, ...children) => update(byId(id), [...html("div", {}, ...children).childNodes]);

// A note keeps its element when others come or go above it.
function drawNotes(notes) {
  byId("notes-card").hidden = !notes.length;
  const list = byId("notes"), fresh = notes.map(([text, tone]) => html("li", { class: tone }, text));
  for (const item of [...list.children]) {
    if (!fresh.some((note) => note.isEqualNode(item))) item.remove();
  }
  fresh.forEach((note, i) => {
    if (!note.isEqualNode(list.children[i] ?? null)) list.insertBefore(note, list.children[i] ?? null);
  });
  update(list, fresh.map((note) => note.cloneNode(true)));
}

// Each tone has a shape too, for those who cannot tell the colours apart.
function mark(tone, r) {
  const d = {
    bad: `M0 ${-1.3 * r}L${1.3 * r} 0L0 ${1.3 * r}L${-1.3 * r} 0Z`,
    warning: `M0 ${-1.25 * r}L${1.2 * r} ${0.9 * r}H${-1.2 * r}Z`,
  }[tone];
  return d ? svg("path", { class: `mark ${tone}`, d }) : svg("circle", { class: `mark ${tone}`, r });
}
const ring = (r) => svg("circle", { class: "ring", r });
const icon = (shape) => svg("svg", { viewBox: "-11 -7 22 14" }, shape);
const stroke = (kind) => (tone) => svg("path", { class: `${kind} ${tone}`, d: "M-10 0H10" });
const legend = (entries, shape) =>
  html("span", { class: "legend" }, entries.map(([tone, text]) => html("span", {}, icon(shape(tone)), text)));

function drawGraph({ nodes, edges, named, node_legend, edge_legend, ring_legend }) {
  byId("graph-card").hidden = !nodes.length;
  const radius = Math.max(3.5, Math.min(11, 55 / Math.sqrt(nodes.length)));
  const at = nodes.map(([, , , x, y]) => [Math.round(175 * x), Math.round(-175 * y)]);
  const line = ([one, other]) => `M${at[one]}L${at[other]}`;
  const lines = ["absent", "plain", "good", "warning", "bad"].map((tone) =>
    svg("path", { class: `edge ${tone}`, d: edges.filter((edge) => edge[2] === tone).map(line).join("") }));
  const tips = edges.filter((edge) => edge[3]).map((edge) =>
    svg("path", { class: "reach", d: line(edge) }, svg("title", {}, edge[3])));
  const labels = placeLabels(nodes, named, at, radius), nameOf = ({ x, y, text }) => svg("text", { x, y }, text);
  const marks = nodes.map(([label, tone, tip, , , ringed], node) =>
    svg("g", { class: "node", transform: `translate(${at[node]})`, "data-node": node },
      svg("title", {}, tip ? `${label}: ${tip}` : label), mark(tone, radius),
      ringed ? ring(1.7 * radius) : [], labels.has(node) ? nameOf(labels.get(node)) : []));
  const crowd = Math.sqrt(edges.length);
  byId("graph").style.setProperty("--width", Math.max(0.3, Math.min(1.5, 20 / crowd)));
  byId("graph").style.setProperty("--opacity", Math.max(0.08, Math.min(0.5, 12 / crowd)));
  replace("graph", lines, tips, marks);
  const kinds = Object.entries(ring_legend ? { ...node_legend, ring: ring_legend } : node_legend);
  replace("legend", legend(kinds, (kind) => (kind === "ring" ? ring(6) : mark(kind, 5))),
    legend(Object.entries(edge_legend), stroke("edge")));
}

// Returns about `count` round numbers, from one at or below `low` to one at or above `high`.
function ticks(low, high, count) {
  const margin = high > low ? 0 : Math.abs(low) / 100 || 1;
  const rough = (high - low + 2 * margin) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= 0.999 * rough);
  const first = Math.floor((low - margin) / step), last = Math.ceil((high + margin) / step);
  return Array.from({ length: last - first + 1 }, (_, i) => (first + i) * step);
}

function short(value) {
  const size = Math.abs(value);
  return size >= 1e6 || (size && size < 1e-3) ? value.toExponential(1) : String(+value.toPrecision(5));
}

function clock(seconds, span) {
  const day = span > 43200 ? { month: "short", day: "numeric" } : {};
  const time = { hour: "2-digit", minute: "2-digit", second: span < 600 ? "2-digit" : undefined };
  return new Date(1000 * seconds).toLocaleString([], { ...day, ...time, hourCycle: "h23" });
}

function chartOf({ title, axis, x, curves, low, high, percent }) {
  const left = 50, right = 505, top = 8, bottom = 160;
  const levels = ticks(low, high, 4), least = levels[0], most = levels.at(-1);
  const start = x[0] ?? 0, span = x.at(-1) - start || 0;
  const across = (value) => left + (span ? ((value - start) / span) * (right - left) : 0);
  const up = (value) => bottom - Math.max(0, Math.min(1, (value - least) / (most - least))) * (bottom - top);
  const marks = !span ? x.slice(0, 1)
    : axis === "time" ? [0, 1, 2, 3].map((i) => start + (span * i) / 3)
    : ticks(start, start + span, 6).filter((v) => Number.isInteger(v) && v >= start && v <= start + span);
  const path = (values) => values.map((value, i) => {
    if (value === null) return "";
    const place = `${across(x[i]).toFixed(1)} ${up(value).toFixed(1)}`;
    return (values[i - 1] ?? null) === null ? `M${place}h0` : `L${place}`;
  }).join("");
  const summaries = curves.filter((curve) => curve[3] === null).map(([label, tone]) => [tone, label]);
  return html("section", {},
    html("h2", {}, title, legend(summaries, stroke("curve"))),
    svg("svg", { viewBox: "0 0 520 182", role: "img", "aria-label": `${title} by ${axis}` },
      levels.flatMap((level) => [
        svg("path", { class: "grid", d: `M${left} ${up(level)}H${right}` }),
        svg("text", { x: left - 6, y: up(level) + 4, "text-anchor": "end" },
          percent ? `${short(100 * level)}%` : short(level)),
      ]),
      marks.map((value, i) => svg("text",
        { x: across(value), y: bottom + 17, "text-anchor": across(value) > right - 20 ? "end" : "middle" },
        axis === "time" ? clock(value, span) : `${i ? "" : "round "}${value.toLocaleString("en")}`)),
      curves.map(([label, tone, values, node]) =>
        svg("path", { class: `curve ${tone}`, d: path(values), "data-node": node }, svg("title", {}, label)))));
}

function drawTable({ table: { caption, header, rows, words }, row_per_node, graph: { nodes } }) {
  byId("table-card").hidden = !rows.length;
  const cells = (tag, texts, tone) => texts.map((text, column) =>
    html(tag, { class: column < words ? null : "number" }, tone && !column ? icon(mark(tone, 5)) : [], text));
  replace("table-title", caption);
  replace("table",
    html("thead", {}, html("tr", {}, cells("th", header))),
    html("tbody", {}, rows.map((row, node) => row_per_node
      ? html("tr", { class: nodes[node][1], "data-node": node }, cells("td", row, nodes[node][1]))
      : html("tr", {}, cells("td", row)))));
}

// A node under the pointer stands out in the graph, the curves and the table at once.
function highlight() {
  for (const element of document.querySelectorAll("[data-node]")) {
    element.classList.toggle("chosen", element.dataset.node === chosen);
  }
}
document.addEventListener("pointerover", ({ target }) => {
  chosen = target.closest("[data-node]")?.dataset.node ?? null;
  highlight();
});

function draw(view) {
  document.title = `${view.title} - bridge-flower`;
  replace("title", view.title);
  replace("facts", view.facts.map(([label, value, tone]) =>
    html("div", {}, html("dt", {}, label), html("dd", { class: tone }, value))));
  drawNotes(view.notes);
  drawGraph(view.graph);
  replace("charts", view.charts.map(chartOf));
  drawTable(view);
  highlight();
}

async function poll() {
  const view = await fetch("view.json", { signal: AbortSignal.timeout(TIMEOUT_MS) })
    .then((reply) => reply.json())
    .catch(() => null);
  setTimeout(poll, POLL_MS);
  if (view && view.time !== drawn) {
    draw(view);
    drawn = view.time;
  }
  const updated = drawn ? `Updated at ${clock(drawn, 0)}.` : "";
  document.body.classList.toggle("stale", !view);
  replace("updated", view ? updated : `bridge-flower watch does not answer. ${updated}`);
}
poll();
