import { z } from 'zod'
import { defineTool } from '../define.ts'
import { createNameSchema } from '../fields.ts'
import { RetryOutput } from './outputs.ts'
import { toStatusView } from './views.ts'

export const taskRetry = defineTool({
  name: 'task_retry',
  output: RetryOutput,
  title: 'Retry a failed task',
  description: 'Resubmit a failed task and its failed dependents.',
  scope: 'run',
  effect: { repeatable: true, destructive: true },
  core: true,
  input: z.strictObject({ taskId: createNameSchema() }),
  async handler({ taskId }, context) {
    const { task, taskIds, deduplicated } = await context.tasks.retry(context.caller, taskId)
    return {
      ...toStatusView(task, context),
      taskIds,
      ...(deduplicated && {
        deduplicated,
        note: 'This task was retried before. To run it once more, retry the new taskId.',
      }),
    }
  },
})
