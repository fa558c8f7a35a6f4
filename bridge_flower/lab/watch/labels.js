// Places the nodes' names in the graph, so that none covers another or a node, or leaves the picture.

const LENGTHS = [24, 20, 16, 13, 10, 8, 6, 4], HEIGHT = 16, GAP = 3;
// From other nodes, so that a name is not taken for theirs. In a crowd there may be none to spare.
const CLEARANCES = [9, 0];
const TURNS = [0, 1, -1, 2, -2, 3, -3, 4].map((eighths) => (eighths * Math.PI) / 4);
const ruler = new OffscreenCanvas(0, 0).getContext("2d");
ruler.font = "13px system-ui, sans-serif";

const overlap = (a, b) =>
  Math.abs(a.x - b.x) < a.halfWidth + b.halfWidth && Math.abs(a.y - b.y) < a.halfHeight + b.halfHeight;

// Returns how many letters two lists of letters share from their start.
function shared(one, other) {
  const at = one.findIndex((letter, i) => letter !== other[i]);
  return at < 0 ? one.length : at;
}

// Cuts a name down around the first letter that tells it from all the others.
function shortened(letters, others, most) {
  if (letters.length <= most) return letters.join("");
  const telling = Math.max(0, ...others.map((other) => shared(letters, other)));
  if (telling < most - 1) return `${letters.slice(0, most - 1).join("")}…`;
  const start = Math.min(telling - Math.floor((most - 2) / 2), letters.length - most + 1);
  const atEnd = start + most - 1 === letters.length;
  return `…${letters.slice(start, start + most - (atEnd ? 1 : 2)).join("")}${atEnd ? "" : "…"}`;
}

// Returns the place of each text, from its node, or nothing for one that has no room.
function placed(texts, at, radius, clearance) {
  const { width, height } = document.getElementById("graph").viewBox.baseVal;
  const marks = at.map(([x, y]) => ({ x, y, halfWidth: radius + clearance, halfHeight: radius + clearance }));
  const taken = [], labels = new Map();
  for (const [node, text] of texts) {
    const [x, y] = at[node], outwards = Math.hypot(x, y) > 20 ? Math.atan2(y, x) : -Math.PI / 2;
    const halfWidth = ruler.measureText(text).width / 2 + 1, halfHeight = HEIGHT / 2, room = radius + GAP;
    const box = TURNS.map((turn) => {
      const dx = Math.cos(outwards + turn), dy = Math.sin(outwards + turn);
      const reach = Math.min((halfWidth + room) / Math.abs(dx), (halfHeight + room) / Math.abs(dy));
      return { x: x + reach * dx, y: y + reach * dy, halfWidth, halfHeight };
    }).find((box) =>
      Math.abs(box.x) + halfWidth <= width / 2 && Math.abs(box.y) + halfHeight <= height / 2
      && !marks.some((mark, other) => other !== node && overlap(box, mark))
      && !taken.some((other) => overlap(box, other)));
    if (box) {
      taken.push(box);
      labels.set(node, { text, x: Math.round(box.x - x), y: Math.round(box.y - y + 4.5) });
    }
  }
  return labels;
}

// Cuts all the names to the greatest length at which most have room. The tooltips hold them whole.
export function placeLabels(nodes, named, at, radius) {
  const names = nodes.map(([label]) => [...label]);
  const text = (node, most) => shortened(names[node], names.filter((_, other) => other !== node), most);
  const texts = LENGTHS.map((most) => named.map((node) => [node, text(node, most)]));
  return CLEARANCES.flatMap((clearance) => texts.map((each) => placed(each, at, radius, clearance)))
    .reduce((best, labels) => (labels.size > best.size ? labels : best));
}
