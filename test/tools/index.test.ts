import { readFileSync } from 'node:fs'
import { expect, test } from 'vitest'
import { z } from 'zod'
import { buildInstructions } from '../../daemon/tools/guide.ts'
import { tools, selectTools } from '../../daemon/tools/index.ts'

const getToolNames = (list) => list.map(({ name }) => name)
const listOmittedTools = (list) => getToolNames(tools).filter((name) => !getToolNames(list).includes(name))
const getToolText = (list) =>
  list
    .map(({ description, input }) => description + JSON.stringify(z.toJSONSchema(input, { io: 'input' })))
    .join()

test('the core tools, their next steps and the instructions name no other tool', () => {
  const core = selectTools({ resourceFirst: false }, 'core')
  const nextSteps = readFileSync(new URL('../../daemon/tools/tasks/next-step.ts', import.meta.url), 'utf8')
  const text = getToolText(core) + nextSteps + buildInstructions({ resourceFirst: false })
  expect(core).toHaveLength(11)
  expect(listOmittedTools(core).filter((name) => text.includes(name))).toEqual([])
})

test('under resourceFirst, the instructions explain each removed tool that a description names', () => {
  const listed = selectTools({ resourceFirst: true })
  const mentionedNames = listOmittedTools(listed).filter((name) => getToolText(listed).includes(name))
  expect(mentionedNames.filter((name) => !buildInstructions({ resourceFirst: true }).includes(name))).toEqual(
    [],
  )
})

test("every default timeoutMs is below the client's request timeout", () => {
  const defaultTimeouts = tools.flatMap(({ input }) => input.shape.timeoutMs?.parse(undefined) ?? [])
  expect(defaultTimeouts).toEqual([45_000, 45_000, 45_000, 45_000])
})
