// Lists the worst few layers or heads for each kind of problem, with links to their cells.

const MOST_NAMED = 3; // of each kind, so that hundreds of one cannot hide another

function troubles({ status, layers }) {
  const heads = layers.flatMap((layer) => ["k", "v"].flatMap((side) => layer[side].map((head) => (
    { ...head, layer, column: side + head.head, part: `, ${side.toUpperCase()} head ${head.head}` }
  ))));
  const perToken = ({ clipped, layer }) => clipped / (layer.tokens || 1);
  const clipsMore = (one, other) => perToken(other) - perToken(one) || one.headroom - other.headroom;
  const clipping = ({ clipped, headroom }) =>
    `${counted(clipped, "value")}${headroom && headroom < 1 ? `, headroom ${headroomText(headroom)}` : ""}`;
  return [
    {
      title: "NaN or infinity", unit: "head", view: "headroom",
      places: heads.filter((head) => head.non_finite).sort((one, other) => other.non_finite - one.non_finite),
      detail: (head) => counted(head.non_finite, "value"),
    },
    {
      title: "Drift", unit: "layer", view: "error",
      places: status.layers.map((layer) => ({ layer, column: "drift", drift: layer.live_error?.drift }))
        .filter(({ drift }) => drift > MAX_DRIFT).sort((one, other) => other.drift - one.drift),
      detail: ({ drift }) => `${drift}× the fit's error`,
    },
    {
      title: "Clipping", unit: "head", view: "headroom",
      places: heads.filter((head) => head.clipped).sort(clipsMore),
      detail: clipping,
    },
    {
      title: "Clipping of Q", unit: "layer", view: "clipped",
      places: layers.map((layer) => ({ layer, column: "q", clipped: layer.q_clipped }))
        .filter(({ clipped }) => clipped).sort(clipsMore),
      detail: clipping,
    },
  ];
}

function worstOf(figures) {
  return troubles(figures).filter(({ places }) => places.length).map(({ title, unit, view, places, detail }) => {
    const item = (place) => {
      const { layer, column, part = "" } = place;
      const name = layer.index === null ? layer.name : `Layer ${layer.index}`;
      const link = element("a", name + part, { href: `#${cellId(layer, column)}` });
      link.dataset.view = view;
      return element("li", [link, `: ${detail(place)}`]);
    };
    const extent = counted(places.length, unit) + (places.length > MOST_NAMED ? ". The worst:" : "");
    return element("section", [
      element("h2", `${title} in ${extent}`), element("ol", places.slice(0, MOST_NAMED).map(item)),
    ]);
  });
}
