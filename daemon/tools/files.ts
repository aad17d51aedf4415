import { z } from 'zod'
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { normaliseFilePath } from '../utils/paths.ts'
import { defineReadOnlyTool } from './define.ts'
import { createNameSchema, createPathSchema } from './fields.ts'
import { FileOutput } from './tasks/outputs.ts'

/** The longest UTF-8 character. */
const MIN_PAGE_BYTES = 4
const DEFAULT_PAGE_BYTES = 12_000
export const MAX_PAGE_BYTES = 2 * 1024 * 1024

export const taskFile = defineReadOnlyTool({
  name: 'task_file',
  needs: 'objects',
  output: FileOutput,
  title: "Read a task's file",
  description: 'A file as a task left it, in pages.',
  advancedArguments: ['limit'],
  core: true,
  input: z.strictObject({
    taskId: createNameSchema(),
    path: createPathSchema(),
    offset: z.int().min(0).optional(),
    limit: z.int().min(MIN_PAGE_BYTES).max(MAX_PAGE_BYTES).optional(),
  }),
  handler({ taskId, path, offset = 0, limit = DEFAULT_PAGE_BYTES }, { tasks, changes, caller }) {
    const task = tasks.require(caller, taskId)
    const { finishedAt } = task
    if (finishedAt === null)
      throw new AppError(
        'conflict',
        buildMessage`This task is still ${task.status}. Wait for it with ${apiName('task_wait')}.`,
      )
    const request = { path: normaliseFilePath('path', path, task), offset, limit, finishedAt }
    return changes.readFilePage({ ...task, roots: caller.roots }, request)
  },
})
