import { z } from 'zod'
import { isFinished } from '../tasks/task.ts'
import { createNameSchema } from '../tools/fields.ts'
import { taskList, taskResult } from '../tools/tasks/lifecycle.ts'
import { toTaskView } from '../tools/tasks/results.ts'
import { toRowView, toStatusView } from '../tools/tasks/views.ts'
import type { ToolContext } from '../tools/define.ts'
import type { Topic } from './changes.ts'
import { defineResource, delegateToTool, type Resource } from './define.ts'

const getTaskTopics = ({ taskId = '' }: Record<string, string>): Topic[] => [`task:${taskId.toLowerCase()}`]

async function readQueuePage({ before }: { before?: number }, context: ToolContext) {
  const list = await delegateToTool(taskList, { before }, context)
  return {
    ...list,
    next: list.truncated && `There are older tasks at dsh://queue/before/${list.nextBefore}.`,
  }
}

export const taskResources: Resource[] = [
  defineResource({
    uri: 'dsh://queue',
    description: 'Your newest 100 tasks, oldest first.',
    getTopics: () => ['tasks'],
    handler: readQueuePage,
  }),
  defineResource({
    uri: 'dsh://queue/before/{before}',
    name: 'older tasks',
    description: 'The next 100 tasks. Pass nextBefore of the last page.',
    input: z.strictObject({ before: z.int().min(0) }),
    getTopics: () => ['tasks'],
    handler: readQueuePage,
  }),
  defineResource({
    uri: 'dsh://queue/{taskId}',
    name: 'task',
    description: "A task's status and open prompts, and its full result once it has finished.",
    input: z.strictObject({ taskId: createNameSchema() }),
    getTopics: getTaskTopics,
    handler({ taskId }, context) {
      const task = context.tasks.require(context.caller, taskId)
      const { phase, prompts, error, next } = toStatusView(task, context)
      const hasResult = isFinished(task) && task.startedAt !== null
      return {
        ...toRowView(task, context),
        phase,
        prompts,
        error,
        next,
        result: hasResult ? toTaskView(task, 'full', context) : undefined,
      }
    },
  }),
  defineResource({
    uri: 'dsh://queue/{taskId}/answer/{offset}',
    name: 'task answer',
    description: "A page of the agent's whole answer. Start at 0, then pass nextOffset.",
    input: z.strictObject({ taskId: createNameSchema(), offset: z.int().min(0) }),
    getTopics: getTaskTopics,
    handler: (variables, context) => delegateToTool(taskResult, variables, context),
  }),
]
