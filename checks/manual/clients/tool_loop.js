// A tool loop in Vercel's AI SDK, with its default OpenAI provider. Arguments: the model, the question.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const [model, prompt] = process.argv.slice(2);
const cities = [];
const get_weather = tool({
  description: "Get the current weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => {
    cities.push(city);
    return "Sunny, 23 degrees";
  },
});
const tools = { get_weather };
const { text } = await generateText({ model: openai(model), prompt, tools, stopWhen: stepCountIs(5) });
console.log(JSON.stringify({ cities, text }));
