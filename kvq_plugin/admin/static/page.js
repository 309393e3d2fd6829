"use strict";

const REFRESH_MS = 2000;
const MAX_DRIFT = 2; // as in the shipped alert
const byId = (id) => document.getElementById(id);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en");

// The key lives only in this variable, and goes only to this server.
let key = "";
let latest = null;
let timer = null;

// What each view shows for one head, and in which colour.
const MEASURES = {
  headroom: {
    legend: "The scale's range over the largest value seen. Red clips, orange is within 25% of it.",
    cell: ({ headroom: room }) => room === null ? null : [
      `${room < 1 ? room.toPrecision(2) : compact.format(room)}×`,
      room < 1 ? "bad" : room < 1.25 ? "tight" : room < 8 ? "good" : room < 128 ? "ample" : "vast",
    ],
  },
  clipped: {
    legend: "Values clipped since start-up. Red is more than one in 100 tokens.",
    cell: ({ clipped }, { tokens }) => clipped === null ? null : [
      compact.format(clipped),
      clipped === 0 ? "good" : clipped * 100 > tokens ? "bad" : "tight",
    ],
  },
  scale: {
    legend: "The scale in force. Darker is larger.",
    cell: ({ scale }) => [
      scale.toPrecision(2),
      scale < 0.02 ? "good" : scale < 0.2 ? "ample" : "vast",
    ],
  },
};

// Everything from the server enters the page as text, never as markup.
function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function showProblem(text) {
  Object.assign(byId("problem"), { textContent: text, hidden: !text });
}

async function get(route) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(`v1/kvq/${route}`, { headers, cache: "no-store" });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  // As FastAPI, vLLM, SGLang and SGLang's key check each spell it.
  const causes = [body?.detail, body?.error?.message, body?.message, body?.error];
  const cause = causes.find((one) => one && typeof one === "string") ?? `HTTP ${reply.status}`;
  throw Object.assign(new Error(cause), { needsKey: [401, 403].includes(reply.status) });
}

function describeHead(layer, side, head) {
  const facts = { scale: head.scale, maximum: head.amax, clipped: head.clipped, "non-finite": head.non_finite };
  const lines = Object.entries(facts).filter(([, value]) => value !== null);
  const title = `${layer.name}, ${side.toUpperCase()} head ${head.head} (${layer.source} scale)`;
  return [title, ...lines.map(([name, value]) => `${name}: ${value}`)].join("\n");
}

function drawTable(header, rows) {
  const [head, body] = [element("thead"), element("tbody")];
  head.append(...header);
  body.append(...rows);
  byId("map").replaceChildren(head, body);
}

const layerLabel = (layer) => element("th", layer.index ?? layer.name, { scope: "row", title: layer.name });

function drawErrors(statuses) {
  const row = (...cells) => {
    const tr = element("tr");
    tr.append(...cells);
    return tr;
  };
  const cell = (figure, show, className = "none") =>
    figure === null ? element("td", "–", { className: "none" }) : element("td", show(figure), { className });
  const nats = (figure) => figure.toPrecision(2);
  const percent = (figure) => `${compact.format(100 * figure)}%`;
  const titles = ["Layer", "K", "Fit", "V", "Fit", "Drift", "Samples"];
  drawTable(
    [row(...titles.map((title) => element("th", title, { scope: "col" })))],
    statuses.filter((layer) => layer.live_error).map(({ live_error: error, ...layer }) => row(
      layerLabel(layer),
      cell(error.key, nats, "good"), cell(error.expected_key, nats),
      cell(error.value, percent, "good"), cell(error.expected_value, percent),
      cell(error.drift, (drift) => `${drift}×`, `drift ${error.drift > MAX_DRIFT ? "bad" : "good"}`),
      cell(error.samples, compact.format),
    )),
  );
}

const ERROR_LEGEND = "What rounding does to attention on this traffic, beside what the profile's fit predicted: " +
  "for K in nats of the logits, and for V as a share of the output. Drift is the larger ratio.";

function showDrift({ error_drift: drift }) {
  const isHigh = drift > MAX_DRIFT;
  const advice = isHigh ? " The weights or the traffic differ from the fit's: calibrate with both." : "";
  Object.assign(byId("drift"), {
    hidden: !Number.isFinite(drift),
    className: isHigh ? "high" : "",
    textContent: `The live error is ${drift} times what the profile's fit predicted.${advice}`,
  });
}

const countsQuery = (layer) => Number.isFinite(layer.q_clipped);

function drawMap(layers, statuses, measure) {
  const width = Math.max(0, ...layers.flatMap((layer) => [layer.k.length, layer.v.length]));
  const columns = [...Array(width).keys()];
  const steps = new Map(statuses.map((layer) => [layer.name, layer.steps?.join(", ")]));
  const hasSteps = [...steps.values()].some(Boolean);
  const hasQuery = layers.some(countsQuery);
  const row = (label, cellsOf, query = element("th"), last = element("th")) => {
    const tr = element("tr");
    tr.append(label, ...cellsOf("k"), element("td", "", { className: "gap" }), ...cellsOf("v"));
    if (hasQuery) tr.append(query);
    if (hasSteps) tr.append(Object.assign(last, { className: "steps" }));
    return tr;
  };
  const cell = (layer, side, head) => {
    if (!head) return element("td");
    const [text, className] = measure.cell(head, layer) ?? ["–", "none"];
    return element("td", text, { className, title: describeHead(layer, side, head) });
  };
  const queryCell = (layer) => {
    const counted = countsQuery(layer) && MEASURES.clipped.cell({ clipped: layer.q_clipped }, layer);
    const [text, className] = counted || ["–", "none"];
    return element("td", text, { className: `query ${className}` });
  };
  drawTable([
    row(element("th"), (side) => [element("th", `${side.toUpperCase()} heads`, { colSpan: width })]),
    row(
      element("th", "Layer"),
      () => columns.map((head) => element("th", head, { scope: "col" })),
      element("th", "Q clipped", { scope: "col" }),
      element("th", "Steps on Q and K", { scope: "col" }),
    ),
  ], layers.map((layer) => row(
    layerLabel(layer),
    (side) => columns.map((head) => cell(layer, side, layer[side][head])),
    queryCell(layer),
    element("td", steps.get(layer.name) || "scales only"),
  )));
}

function describeAttention({ layers, recent_window: recent }) {
  if (!recent) return "";
  const share = recent.share === null ? "" : `, in ${(100 * recent.share).toFixed(1)}% of request steps so far`;
  const how = recent.bits < 16 ? `at ${recent.bits} bits` : "unrounded";
  const window = recent.requests ? ` The last ${recent.tokens} tokens are read ${how}${share}.` : "";
  return `It attends in ${layers.filter((layer) => layer.attended_by_kvq).length}.${window} `;
}

function summarise(status, layers) {
  if (!status.engine) return "A profile alone: no engine is attached, so there are no live figures.";
  const heads = layers.flatMap((layer) => [...layer.k, ...layer.v]);
  const total = (field) => whole.format(heads.reduce((sum, head) => sum + head[field], 0));
  const written = status.layers.filter((layer) => layer.written_by_kvq).length;
  const tokens = whole.format(Math.max(0, ...layers.map((layer) => layer.tokens)));
  const queries = whole.format(layers.reduce((sum, layer) => sum + (layer.q_clipped ?? 0), 0));
  return `kvq writes ${written} of ${status.layers.length} layers. ` + describeAttention(status) +
    `${tokens} tokens, ${total("clipped")} clipped values, ${total("non_finite")} non-finite.` +
    (layers.some(countsQuery) ? ` ${queries} clipped values of Q.` : "");
}

// As in "0–61, 63".
function asRanges(layers) {
  const runs = [];
  for (const layer of layers) {
    if (runs.at(-1)?.at(-1) === layer - 1) runs.at(-1).push(layer);
    else runs.push([layer]);
  }
  return runs.map((run) => run.length > 2 ? `${run[0]}–${run.at(-1)}` : run.join(", ")).join(", ");
}

function notesOf(status) {
  const layersByNote = new Map();
  for (const layer of status.engine ? status.layers : []) {
    const left = layer.reason ? `not written by kvq: ${layer.reason}`
      : layer.attention_reason && `${status.engine}'s own attention: ${layer.attention_reason}`;
    for (const note of [left, ...layer.notes].filter(Boolean)) {
      layersByNote.set(note, [...(layersByNote.get(note) ?? []), layer.index ?? layer.name]);
    }
  }
  const name = (layers) => layers.length === status.layers.length ? "All layers" : `Layer ${asRanges(layers)}`;
  return [...status.warnings, ...[...layersByNote].map(([note, layers]) => `${name(layers)}: ${note}`)];
}

function draw() {
  const [status, { layers }] = latest;
  const measure = MEASURES[document.querySelector("[name=measure]:checked").value];
  const profile = status.profile ? `${status.profile.path} (${status.profile.recipe.name})` : "none";
  const versions = Object.entries(status.versions).map((pair) => pair.join(" "));
  byId("model").textContent = status.model.name ?? "";
  const formats = [...new Set(status.layers.map((layer) => layer.cache_format).filter(Boolean))];
  byId("facts").textContent = [
    ...versions, `kernels: ${status.kernels}`, `cache: ${formats.join(", ") || "not quantised"}`, `profile: ${profile}`,
    ...(status.engine ? [`mode: ${status.mode}`] : []),
  ].join(" · ");
  byId("summary").textContent = summarise(status, layers);
  const isShaped = Boolean(status.engine) && status.layers.some((layer) => layer.steps?.length);
  byId("download").hidden = isShaped;
  byId("recalibrate").hidden = !isShaped;
  byId("legend").textContent = measure?.legend ?? ERROR_LEGEND;
  byId("error-choice").hidden = !status.layers.some((layer) => layer.live_error);
  showDrift(status);
  byId("notes").replaceChildren(...notesOf(status).map((note) => element("li", note)));
  if (measure) drawMap(layers, status.layers, measure);
  else drawErrors(status.layers);
}

async function refresh() {
  let needsKey = false;
  try {
    const previous = JSON.stringify(latest);
    latest = await Promise.all(["status", "scales"].map(async (route) => (await get(route)).json()));
    if (previous === "null" && !latest[0].engine) document.querySelector("[value=scale]").checked = true;
    if (JSON.stringify(latest) !== previous) draw();
    showProblem("");
  } catch (error) {
    needsKey = Boolean(error.needsKey);
    showProblem(needsKey ? (key && "That key was refused.") : `No fresh figures: ${error.message}`);
  }
  byId("login").hidden = !needsKey;
  document.querySelector("main").hidden = needsKey || !latest;
  clearTimeout(timer);
  if (needsKey) byId("key").focus();
  else timer = setTimeout(refresh, REFRESH_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  if (/^[\x20-\xff]*$/.test(key)) refresh();
  else showProblem("That key has characters that an HTTP header cannot carry.");
});
byId("measure").addEventListener("change", draw);
byId("download").addEventListener("click", async () => {
  try {
    const href = URL.createObjectURL(await (await get("profile")).blob());
    element("a", "", { href, download: "kvq-profile.safetensors" }).click();
  } catch (error) {
    alert(`No profile: ${error.message}`);
  }
});
refresh();
