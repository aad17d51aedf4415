import { join } from 'node:path'
import { writeFiles } from '../../scripts/harness/system.ts'

const PLANNER_SOURCE = `
  import { existsSync } from 'node:fs'
  export const apply = (ctx) => void ctx.on('agent/created', ({ agent: { session } }) => {
    if (existsSync(session.header.cwd + '/plan')) session.append('plan/mode', { active: true })
  })`

/** Patch rows that enable plan mode, as `/plan` does, in sessions whose directory has a file named `plan`. */
export const createPlannerPatch = (directory: string) => [
  {
    insert: [
      { id: 'planner', name: join(writeFiles(directory, { 'planner.mjs': PLANNER_SOURCE }), 'planner.mjs') },
    ],
  },
]
