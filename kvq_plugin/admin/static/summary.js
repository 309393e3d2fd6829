// The sentences above the table.

const DIGEST_DIGITS = 16; // as in KVQ_PEERS_PROFILE

function factsOf(status) {
  const describe = ({ path, recipe, sha256 }) => `${path} (${recipe.name}, digest ${sha256.slice(0, DIGEST_DIGITS)})`;
  const formats = [...new Set(status.layers.map((layer) => layer.cache_format).filter(Boolean))];
  return [
    ...Object.entries(status.versions).map((pair) => pair.join(" ")),
    `kernels: ${status.kernels}`,
    `cache: ${formats.join(", ") || "not quantised"}`,
    `profile: ${status.profile ? describe(status.profile) : "none"}`,
    status.draft_profile && `draft profile: ${describe(status.draft_profile)}`,
    status.engine && `mode: ${status.mode}`,
  ].filter(Boolean).join(" · ");
}

function describeAttention({ layers, recent_window: recent }) {
  if (!recent) return "";
  const share = recent.share === null ? "" : `, in ${percentDown(recent.share)} of request steps so far`;
  const how = recent.bits < 16 ? `at ${recent.bits} bits` : "unrounded";
  const window = recent.requests ? ` The last ${recent.tokens} tokens are read ${how}${share}.` : "";
  return `It attends in ${layers.filter((layer) => layer.attended_by_kvq).length}.${window} `;
}

function summarise({ status, layers }) {
  if (!status.engine) return "A profile alone: no engine is attached, so there are no live figures.";
  const written = status.layers.filter((layer) => layer.written_by_kvq).length;
  const writes = `kvq writes ${written} of ${status.layers.length} layers`;
  if (!written && !layers.some(countsQuery)) return `${writes}, so there are no live figures.`;
  const heads = layers.flatMap((layer) => [...layer.k, ...layer.v]);
  const total = (items, field) => items.reduce((sum, item) => sum + (item[field] ?? 0), 0);
  return `${writes}. ${describeAttention(status)}` +
    `${counted(Math.max(0, ...layers.map((layer) => layer.tokens)), "token")}, ` +
    `${counted(total(heads, "clipped"), "clipped value")}, ${whole(total(heads, "non_finite"))} non-finite.` +
    (layers.some(countsQuery) ? ` ${counted(total(layers, "q_clipped"), "clipped value")} of Q.` : "");
}

function describeDrift({ error_drift: drift }) {
  if (!Number.isFinite(drift)) return "";
  const advice = drift > MAX_DRIFT ? " The weights or the traffic differ from the fit's: calibrate with both." : "";
  return `Over all layers, the live error is ${drift} times what the profile's fit predicted.${advice}`;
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
    const joined = layer.joined_from
      && `${status.engine}'s kernel reads the older tokens, from a batch of ${layer.joined_from}: ${layer.kernel_reason}`;
    for (const note of [left, joined, ...layer.notes].filter(Boolean)) {
      layersByNote.set(note, [...(layersByNote.get(note) ?? []), layer.index ?? layer.name]);
    }
  }
  const name = (layers) => layers.length === status.layers.length ? "All layers" : `Layer ${asRanges(layers)}`;
  return [
    ...status.warnings.map((warning) => element("li", warning, { className: "warning" })),
    ...[...layersByNote].map(([note, layers]) => element("li", `${name(layers)}: ${note}`)),
  ];
}

// Why /v1/kvq/profile would refuse, or nothing.
function whyNoProfile({ status, layers }) {
  if (!status.engine) return "";
  if (status.layers.some((layer) => layer.steps?.length)) {
    return "Q and K are shaped, so live figures cannot make a profile. " +
      "If values clip, run kvq calibrate with --text of your traffic.";
  }
  const writerOf = (layer) => layers.find((one) => one.name === layer.shares_with) ?? layer;
  const tokens = layers.filter((layer) => layer.index !== null).map((layer) => writerOf(layer).tokens);
  if (!tokens.length || tokens.includes(null)) return "There is no profile to download unless kvq writes every layer.";
  return tokens.includes(0) ? "A profile can be downloaded once every layer has seen a request." : "";
}
