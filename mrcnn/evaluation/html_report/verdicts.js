// The verdicts of errors.py, and what they add up to at the threshold that is set.
// A detection counts from its score down. A label has a verdict of "missed", which counts above its score.
const [MISSED, RIGHT, IGNORED] = ["missed", "right", "ignored"].map((name) => data.kinds.indexOf(name));
const ERROR_KINDS = data.kinds.slice(0, RIGHT);
// Reading the rows by index is faster than destructuring them, which shows when a large report opens.
const verdicts = data.verdicts.map((row) => ({
  image: row[0], kind: row[1], classId: row[2], trueClass: row[3], score: row[4], area: row[5], trueArea: row[6],
  box: row[7], iou: row[8], doubt: row[9]?.doubt, suspicion: row[9]?.suspicion, outline: row[9]?.outline, label: row[9]?.label,
}));
const verdictsOf = grouped(verdicts, (verdict) => verdict.image);
let threshold = data.minScore;

const imageName = (image) => data.images[image][0];
const className = (id) => named(data.classes[id]);
const isKept = ({ score }) => score !== null && score >= threshold;
const isError = (verdict) => (verdict.kind === MISSED ? !isKept(verdict) : verdict.kind < RIGHT && isKept(verdict));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const share = (part, total) => (total ? part / total : null);

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

// Returns the numbers of labels, of detections and of right ones for each class id. Index 0 has all classes together.
function tallies() {
  const byClass = data.classes.map(() => ({ labels: 0, found: 0, right: 0 }));
  for (const verdict of verdicts) {
    const tally = byClass[verdict.classId];
    if (verdict.kind === MISSED) tally.labels += 1;
    else if (verdict.kind !== IGNORED && isKept(verdict)) {
      tally.found += 1;
      if (verdict.kind === RIGHT) tally.right += 1;
    }
  }
  for (const name of Object.keys(byClass[0])) byClass[0][name] = sum(byClass.map((tally) => tally[name]));
  return byClass;
}

// Returns [kind, true class, detected class, times] for the largest groups of errors. Class 0 is nothing.
function commonest(errors) {
  const detected = ({ kind, classId }) => (kind === MISSED ? 0 : classId);
  const base = data.classes.length;
  const groups = grouped(errors, (error) => (error.kind * base + error.trueClass) * base + detected(error));
  const ranked = [...groups].sort(([a, ofA], [b, ofB]) => ofB.length - ofA.length || a - b).slice(0, data.mostCommonest);
  return ranked.map(([, group]) => [group[0].kind, group[0].trueClass, detected(group[0]), group.length]);
}
