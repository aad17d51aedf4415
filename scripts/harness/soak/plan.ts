import { Random } from './random.ts'

const KIND_WEIGHTS = {
  plain: 6,
  shared: 6,
  orphan: 2,
  subagent: 2,
  background: 2,
  verify: 2,
  isolated: 1,
  autoApply: 2,
  dependent: 1,
}
const CANCEL_PERCENT = 5
const SHARED_SESSION_COUNT = 3
/** Shared sessions are replaced after this many tasks of any kind, which keeps their conversations short. */
const SESSION_ROTATION_TASKS = 100

export type TaskKind = keyof typeof KIND_WEIGHTS
const WEIGHTED_KINDS = Object.entries(KIND_WEIGHTS).flatMap(([kind, weight]) =>
  Array<TaskKind>(weight).fill(kind as TaskKind),
)

export interface Plan {
  index: number
  kind: TaskKind
  /** Relative to the workspace root. */
  directory: string
  /** Duration of each command. */
  seconds: number
  cancelAfterMs: number | undefined
}

export function planTasks(seed: number, count: number): Plan[] {
  const random = new Random(seed, 'jobs')
  const kinds = random.generateShuffled(WEIGHTED_KINDS)
  return Array.from({ length: count }, (_, index) => {
    const kind = kinds.next().value
    const sharedDirectory = `shared-${Math.floor(index / SESSION_ROTATION_TASKS)}-${random.nextInt(SHARED_SESSION_COUNT)}`
    return {
      index,
      kind,
      directory:
        kind === 'shared'
          ? sharedDirectory
          : kind === 'autoApply'
            ? `origin-${Math.floor(index / SESSION_ROTATION_TASKS)}`
            : `task-${index}`,
      seconds: random.nextInt(200) / 1000,
      cancelAfterMs: random.nextBoolean(CANCEL_PERCENT) ? random.nextInt(2000) : undefined,
    }
  })
}

export const getEffectFile = ({ index }: Plan) => `effect-${index}`
/** Written by the dependency of a `dependent` task. */
export const getStepFile = ({ index }: Plan) => `step-${index}`
export const getFixFile = ({ index }: Plan) => `fix-${index}`

/** The task writes one line to each of these files. */
export const listExpectedFiles = (plan: Plan) => [
  getEffectFile(plan),
  ...(plan.kind === 'verify' ? [getFixFile(plan)] : []),
]

/** Appears in the command line of every process of the task. */
export const getProcessTag = ({ index }: Plan) => `soak-task-${index}-process`
