import { z } from 'zod'
import type { Config } from '../config/schema.ts'
import type { Store } from '../database/store.ts'
import type { Task } from '../tasks/task.ts'
import type { Logger } from '../utils/log.ts'
import type { HelperClient } from './helper-client.ts'
import type { StorageLayout } from './storage-layout.ts'

export type TaskLocation = Pick<Task, 'id' | 'sessionId' | 'cwd' | 'workdir'>

export interface AuthorizedLocation extends TaskLocation {
  /** The roots of a token, which limit what the git helper can read. */
  roots: string[]
}

export const ChangedFile = z.object({
  path: z.string(),
  status: z.enum(['added', 'modified', 'deleted', 'renamed']),
  from: z.string().optional(),
  /** Line counts; null for a binary file. */
  added: z.number().nullable(),
  removed: z.number().nullable(),
})
export type ChangedFile = z.infer<typeof ChangedFile>

const Commit = z.object({ commit: z.string(), subject: z.string() })
export type Commit = z.infer<typeof Commit>

const RefChange = z.object({ from: z.string().nullable(), to: z.string().nullable() })

/** What a task did to its repository. A field is absent if nothing of that kind changed. */
export const GitEvidence = z.object({
  head: RefChange.extend({ fromBranch: z.string().nullable(), toBranch: z.string().nullable() }).optional(),
  /** New commits on any branch, newest first. */
  commits: z.array(Commit).optional(),
  /** `from` is null for a new branch, and `to` for a deleted one. */
  branches: z.array(RefChange.extend({ name: z.string() })).optional(),
  stashes: z.array(Commit.extend({ status: z.enum(['added', 'removed']) })).optional(),
})
export type GitEvidence = z.infer<typeof GitEvidence>

export interface ChangeDependencies {
  layout: StorageLayout
  store: Store
  helper: HelperClient
  config: () => Config
  log: Logger
}
