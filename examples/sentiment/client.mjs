// node client.mjs TEXT...
const server = process.env.SHOAL_URL ?? "http://127.0.0.1:8000";
const texts = process.argv.slice(2);

const response = await fetch(`${server}/v2/models/sentiment/infer`, {
  method: "POST",
  body: JSON.stringify({
    inputs: [{ name: "text", datatype: "BYTES", shape: [texts.length, 1], data: texts }],
  }),
});
const reply = await response.json();
if (!response.ok) throw new Error(reply.error);

const { label, score } = Object.fromEntries(reply.outputs.map(({ name, data }) => [name, data]));
texts.forEach((text, row) => console.log(label[row], score[row].toFixed(4), text));
