// How a figure is written and coloured.

const MAX_DRIFT = 2; // as in the shipped alert
const numberFormat = (options) => new Intl.NumberFormat("en", options).format;
const whole = numberFormat();
const compact = numberFormat({ notation: "compact", maximumSignificantDigits: 3 });
// Rounding up could move a value across the threshold that sets its colour.
const compactDown = numberFormat({ notation: "compact", maximumSignificantDigits: 3, roundingMode: "floor" });
const percentDown = numberFormat({ style: "percent", minimumFractionDigits: 1, roundingMode: "floor" });
const headroomText = (room) => `${room < 1 ? Math.min(room, 0.99).toPrecision(2) : compactDown(room)}×`;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

const HEADROOM_GRADES = [
  [0.25, "bad severe"], [0.8, "bad"], [1, "bad mild"], [1.25, "tight"], [8, "good"], [128, "ample"],
];
const SCALE_GRADES = [[0.02, "good"], [0.2, "ample"]];
const grade = (figure, grades) => grades.find(([below]) => figure < below)?.[1] ?? "vast";

// Each gives a cell's text and class.
const NO_FIGURE = ["–", "none"];
const headroomFigure = ({ headroom }) =>
  headroom === null ? NO_FIGURE : [headroomText(headroom), grade(headroom, HEADROOM_GRADES)];
const scaleFigure = ({ scale }) => [scale.toPrecision(2), grade(scale, SCALE_GRADES)];

function clippedFigure({ clipped }, { tokens }) {
  if (!Number.isFinite(clipped)) return NO_FIGURE;
  const heavy = clipped > tokens ? "bad severe" : "bad";
  return [compact(clipped), clipped === 0 ? "good" : clipped * 100 > tokens ? heavy : "tight"];
}

// A head that wrote NaN may have any headroom, which must not make it look healthy.
const unlessNonFinite = (figureOf) => (head, layer) => head.non_finite ? ["NaN", "broken"] : figureOf(head, layer);
