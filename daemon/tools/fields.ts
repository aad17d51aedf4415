import { z } from 'zod'

export const MAX_TEXT_CHARS = 1_000_000
export const DEFAULT_WAIT_MS = 45_000
export const MAX_WAIT_MS = 3_600_000

/** An id or another short name. */
export const createNameSchema = () => z.string().trim().min(1).max(200)
export const createPathSchema = () => z.string().min(1).max(4096)
export const createTextSchema = () =>
  z
    .string()
    .max(MAX_TEXT_CHARS)
    .refine((value) => value.trim() !== '', 'must not be empty')

export const createWaitMsSchema = () => z.int().min(0).max(MAX_WAIT_MS).default(DEFAULT_WAIT_MS)

const MAX_PATTERNS = 200

/** Paths or globs. */
export const createPatternsSchema = () =>
  z
    .array(
      createPathSchema().refine(
        (value) => value.trim() !== '' && !value.includes('\0'),
        'must be a path or a glob',
      ),
    )
    .max(MAX_PATTERNS)

const createCommandSchema = () =>
  z
    .string()
    .min(1)
    .max(20_000)
    .refine((value) => !value.includes('\0'), 'must not contain a NUL character')

/** The task arguments for which a project file can give defaults. */
export const projectFields = {
  verify: createCommandSchema().optional().describe('Shell command that must pass.'),
  verifyRetries: z.int().min(0).max(10).optional().describe('Agent retries if it fails; default 1.'),
  isolate: z.boolean().optional().describe('Work in a private clone, for task_apply.'),
  setup: createCommandSchema().optional().describe('Shell command to prepare the clone.'),
  setupCacheKey: createPatternsSchema().optional().describe('Files that setup depends on.'),
  copyFiles: createPatternsSchema().optional().describe('Ignored files for the clone.'),
  protectedPaths: createPatternsSchema().optional().describe('Globs that must not change.'),
}

const MAX_INPUT_FILES = 200

export const createFilesSchema = () =>
  z
    .array(
      z.strictObject({
        path: createPathSchema(),
        content: z.string(),
        encoding: z.enum(['utf8', 'base64']).optional(),
      }),
    )
    .max(MAX_INPUT_FILES)
