// The output schemas of the task tools. `defineTool` checks each handler's result type against its schema.
import { z } from 'zod'
import { ChangedFile } from '../../changes/types.ts'
import { TaskStatus } from '../../tasks/task.ts'
import {
  ChangesState,
  defineOptionalFields,
  PromptView,
  RowView,
  StatusView,
  TaskReference,
  TaskView,
} from './schemas.ts'

const dedupFields = defineOptionalFields({ deduplicated: z.boolean(), note: z.string() })

const answerPageFields = defineOptionalFields({
  text: z.string(),
  totalChars: z.number(),
  offset: z.number(),
  nextOffset: z.number(),
})

export const RunOutput = TaskView.extend(dedupFields)

export const SubmitOutput = StatusView.extend(dedupFields)

/** `taskIds` maps each old id to its new one. */
export const RetryOutput = SubmitOutput.extend({ taskIds: z.record(z.string(), z.string()) })

export const ResultOutput = TaskView.partial({ sessionId: true, resource: true }).extend(answerPageFields)

export const WaitOutput = z.object({
  timeout: z.boolean(),
  elapsedMs: z.number(),
  results: z.array(TaskView),
  unfinished: z.array(StatusView.omit({ prompts: true, next: true, resource: true, sessionId: true })),
  ...answerPageFields,
  ...defineOptionalFields({
    status: TaskStatus,
    prompts: z.array(PromptView),
    unread: z.array(z.string()),
    next: z.string(),
  }),
})

export const ListOutput = z.object({
  tasks: z.array(RowView),
  ...defineOptionalFields({ truncated: z.boolean(), nextBefore: z.number(), next: z.string() }),
})

export const CancelOutput = TaskReference.extend(
  defineOptionalFields({
    cancelled: z.boolean(),
    cancelling: z.boolean(),
    cancelRequested: z.boolean(),
    note: z.string(),
  }),
)

/** An unfinished task has `status` and `next` instead of a diff. */
export const DiffOutput = z.object({
  taskId: z.string(),
  ...defineOptionalFields({
    diff: z.string(),
    fileCount: z.number(),
    totalBytes: z.number(),
    nextOffset: z.number(),
    earlierUnapplied: z.array(z.string()),
    status: TaskStatus,
    next: z.string(),
  }),
})

export const FileOutput = z.object({
  content: z.string(),
  encoding: z.enum(['utf8', 'base64']),
  totalBytes: z.number(),
  nextOffset: z.number().optional(),
})

export const DiscardOutput = z.object({
  taskId: z.string(),
  changed: z.boolean(),
  changesState: ChangesState.optional(),
})

const MergeOutput = DiscardOutput.extend(
  defineOptionalFields({
    directory: z.string(),
    fileCount: z.number(),
    files: z.array(ChangedFile),
    warning: z.string(),
  }),
)

export const ApplyOutput = MergeOutput.extend(
  defineOptionalFields({ branch: z.string(), commit: z.string(), pushed: z.boolean() }),
)

export const RevertOutput = MergeOutput.extend({ keptIn: z.string().optional() })
