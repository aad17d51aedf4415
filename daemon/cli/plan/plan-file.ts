// Reads the file of `run --plan`.
import { readFileSync, statSync } from 'node:fs'
import { dirname } from 'node:path'
import { z } from 'zod'
import { AppError } from '../../../shared/errors.ts'
import { expandPath } from '../../../shared/home.ts'
import { requireValidSchema } from '../../tasks/output-schema.ts'
import { createNameSchema } from '../../tools/fields.ts'
import { taskInbox } from '../../tools/tasks/start.ts'
import { createErrorWithFix, wrapSystemErrors } from '../../utils/errors.ts'
import { foldName } from '../../utils/normalise.ts'
import { parseInput, quoteValue } from '../../utils/parse.ts'
import { parseYaml, rejectNoBreakSpaces } from '../../utils/yaml.ts'

const MAX_FILE_MIB = 10
const MAX_STEP_COUNT = 5000
/** A command, or a line with a no-break space in its indentation or after its key. */
const NON_PROSE_LINE = /\b(verify|setup):|^[ -]*(\w+:)?[\u00a0\u202f]/
const TASK_ID = /^[\da-f]{8}[\da-f-]*$/i

const StepArguments = taskInbox.input.omit({ idempotencyKey: true })
const Step = StepArguments.extend({ name: createNameSchema() })
const Plan = z.strictObject({
  defaults: StepArguments.omit({ task: true, dependsOn: true, title: true }).default({}),
  steps: z.unknown().optional(),
})

/** `dependsOn` has the names of other steps, or the ids of existing tasks. */
export type Step = z.output<typeof Step>

/** `steps` is a mapping from names to steps, or a list of steps that have a `name`. A step can be just its text. */
function parseSteps(steps: unknown, path: string): Step[] {
  const entries = typeof steps === 'object' && steps !== null ? Object.entries(steps) : []
  if (entries.length === 0 || entries.length > MAX_STEP_COUNT)
    throw createErrorWithFix(
      `${path} must have from 1 to ${MAX_STEP_COUNT} steps.`,
      'Under `steps:`, write the name of each step, with its `task:` indented below it.',
    )
  return entries.map(([key, value]: [string, unknown]) => {
    const fields = typeof value === 'string' ? { task: value } : (value as object)
    return Array.isArray(steps)
      ? parseInput(Step, fields, `Bad step ${Number(key) + 1} in ${path}`)
      : parseInput(Step, { ...fields, name: key }, `Bad step ${quoteValue(key)} in ${path}`)
  })
}

/** Orders `steps` so that each follows its dependencies. Throws for an unknown name and for a cycle. */
export function sortSteps(steps: Step[], path: string): Step[] {
  const createError = (problem: string) => new AppError('invalid_input', `Bad plan in ${path}: ${problem}.`)
  const stepsByName = new Map<string, Step>()
  for (const step of steps) {
    if (stepsByName.has(step.name))
      throw createError(`two steps are named ${quoteValue(step.name)}. Rename one`)
    stepsByName.set(step.name, step)
  }
  const sorted = new Set<Step>()
  for (const root of steps) {
    // Iterative, because a long chain would overflow the call stack.
    const stack = [{ step: root, names: (root.dependsOn ?? []).values() }]
    const activeSteps = new Set([root])
    for (let frame; (frame = stack.at(-1));) {
      const name = frame.names.next().value
      const step = stepsByName.get(name ?? '')
      if (name === undefined) {
        sorted.add(frame.step)
        activeSteps.delete(frame.step)
        stack.pop()
      } else if (!step) {
        if (!TASK_ID.test(name))
          throw createError(
            `${quoteValue(frame.step.name)} depends on ${quoteValue(name)}, which is not a step. Correct the name`,
          )
      } else if (activeSteps.has(step)) {
        const cycle = [...activeSteps].slice([...activeSteps].indexOf(step)).map((member) => member.name)
        throw createError(
          `these steps form a cycle: ${[...cycle.slice(0, 20), name].join(' → ')}. Remove one dependsOn`,
        )
      } else if (!sorted.has(step)) {
        activeSteps.add(step)
        stack.push({ step, names: (step.dependsOn ?? []).values() })
      }
    }
  }
  return [...sorted]
}

/** Precedence, highest first: a step's keys, `flags`, the file's `defaults`. A `cwd` in the file is relative to it. */
export function readPlan(file: string, flags: Partial<Step>): Step[] {
  const path = expandPath(file)
  const bytes = wrapSystemErrors(`Cannot read ${path}`, 'Pass the path of a plan file.', () => {
    if (statSync(path).size <= MAX_FILE_MIB * 1024 ** 2) return readFileSync(path)
    throw createErrorWithFix(`${path} exceeds ${MAX_FILE_MIB} MiB.`, 'Split the plan.')
  })
  const plan = parseInput(
    Plan,
    parseYaml(bytes, path, {
      checkLine: rejectNoBreakSpaces(NON_PROSE_LINE),
      isJson: (keys) => keys.map(foldName).includes('outputschema'),
    }),
    `Bad plan in ${path}`,
  )
  const steps = parseSteps(plan.steps, path).map((step) => {
    const location = [step, flags, plan.defaults].find(
      (layer) => layer.cwd ?? layer.repository ?? layer.sessionId,
    )
    const { cwd, repository, sessionId } = location ?? { cwd: process.cwd() }
    if (step.outputSchema) requireValidSchema(step.outputSchema, `outputSchema of ${quoteValue(step.name)}`)
    return {
      title: step.name,
      ...plan.defaults,
      ...flags,
      ...step,
      cwd: cwd && expandPath(cwd, dirname(path)),
      repository,
      sessionId,
      ref: repository && (step.ref ?? flags.ref ?? plan.defaults.ref),
    }
  })
  return sortSteps(steps, path)
}
