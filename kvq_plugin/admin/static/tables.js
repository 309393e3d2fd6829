// The views of the table. Each draws from a layer's status and its scales.

const hasCounts = ({ layers }) => layers.some((layer) => layer.tokens !== null);
const countsQuery = (layer) => Number.isFinite(layer.q_clipped);
const cellId = (layer, column) => `${encodeURIComponent(layer.name)}-${column}`;

// In order of preference.
const VIEWS = {
  headroom: {
    legend: "Each K and V head's range over the largest value seen. Red clips, and darker clips more. " +
      "Orange is within 25% of it.",
    hasFigures: hasCounts,
    table: (figures) => headTable(figures, unlessNonFinite(headroomFigure)),
  },
  clipped: {
    legend: "Values that each K and V head clipped since start-up. Red is more than one in 100 tokens, " +
      "and dark red more than one a token.",
    hasFigures: hasCounts,
    table: (figures) => headTable(figures, unlessNonFinite(clippedFigure)),
  },
  scale: {
    legend: "The scale in force in each K and V head. Darker is larger.",
    hasFigures: ({ layers }) => layers.length > 0,
    table: (figures) => headTable(figures, scaleFigure),
  },
  error: {
    legend: "What rounding does to attention on this traffic, beside what the profile's fit predicted: " +
      "for K in nats of the logits, and for V as a share of the output. Drift is the larger ratio. " +
      "Samples come from prompts of 32 tokens or more.",
    hasFigures: ({ status }) => status.layers.some((layer) => layer.live_error),
    table: errorTable,
  },
};

function table(titles, rows) {
  const header = ["Layer", ...titles].map((title) => element("th", title, { scope: "col" }));
  const row = ([layer, ...cells]) => element("tr", [
    element("th", layer.index ?? layer.name, { scope: "row", title: layer.name }), ...cells,
  ]);
  return [element("thead", element("tr", header)), element("tbody", rows.map(row))];
}

function describeHead(layer, side, head) {
  const facts = { scale: head.scale, maximum: head.amax, clipped: head.clipped, "non-finite": head.non_finite };
  const lines = Object.entries(facts).filter(([, value]) => value !== null);
  const title = `${layer.name}, ${side.toUpperCase()} head ${head.head} (${layer.source} scale)`;
  return [title, ...lines.map(([name, value]) => `${name}: ${value}`)].join("\n");
}

function headTable({ status, layers }, figureOf) {
  const heads = [...new Set(layers.flatMap((layer) => [...layer.k, ...layer.v].map(({ head }) => head)))];
  heads.sort((one, other) => one - other);
  const steps = new Map(status.layers.map((layer) => [layer.name, layer.steps?.join(", ")]));
  const hasSteps = [...steps.values()].some(Boolean);
  const hasQuery = layers.some(countsQuery);
  const headCells = (layer, side) => heads.map((number) => {
    const head = layer[side].find((one) => one.head === number);
    if (!head) return element("td");
    const [text, className] = figureOf(head, layer);
    return element("td", text, {
      id: cellId(layer, side + number),
      className: head.non_finite ? "broken" : className,
      title: describeHead(layer, side, head),
    });
  });
  const queryCell = (layer) => {
    const [text, className] = clippedFigure({ clipped: layer.q_clipped }, layer);
    return element("td", text, { id: cellId(layer, "q"), className: `query ${className}` });
  };
  // Each column says K or V, which then shows however far the table is scrolled.
  const titles = (side) => heads.map((number) => side + number);
  return table(
    [...titles("K"), "", ...titles("V"), ...hasQuery ? ["Q clipped"] : [], ...hasSteps ? ["Steps on Q and K"] : []],
    layers.map((layer) => [
      layer,
      ...headCells(layer, "k"),
      element("td", [], { className: "gap" }),
      ...headCells(layer, "v"),
      ...hasQuery ? [queryCell(layer)] : [],
      ...hasSteps ? [element("td", steps.get(layer.name) || "scales only", { className: "steps" })] : [],
    ]),
  );
}

function errorTable({ status }) {
  const cell = (figure, write, className = "none") =>
    figure === null ? element("td", "–", { className: "none" }) : element("td", write(figure), { className });
  const nats = (figure) => figure.toPrecision(2);
  const percent = (figure) => `${compact(100 * figure)}%`;
  const driftCell = (layer, drift) => Object.assign(
    cell(drift, () => `${drift}×`, `drift ${drift > MAX_DRIFT ? "bad" : "good"}`),
    { id: cellId(layer, "drift") },
  );
  return table(
    ["K", "Fit", "V", "Fit", "Drift", "Samples"],
    status.layers.filter((layer) => layer.live_error).map(({ live_error: error, ...layer }) => [
      layer,
      cell(error.key, nats, "good"), cell(error.expected_key, nats),
      cell(error.value, percent, "good"), cell(error.expected_value, percent),
      driftCell(layer, error.drift),
      cell(error.samples, compact),
    ]),
  );
}
