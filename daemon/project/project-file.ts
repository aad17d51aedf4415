// Reads `.dsh-sidecar.yml`, and applies its defaults to a submission.
import { closeSync, constants, fstatSync, lstatSync, openSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { z } from 'zod'
import type { TaskRequest } from '../tasks/documents.ts'
import { projectFields } from '../tools/fields.ts'
import { createErrorWithFix, wrapSystemErrors } from '../utils/errors.ts'
import { parseInput } from '../utils/parse.ts'
import { parseYaml, rejectNoBreakSpaces } from '../utils/yaml.ts'
import { PROJECT_FILE_NAME } from './file-name.ts'

const MAX_FILE_KIB = 64
const MISNAMED_FILE_NAME = '.dsh-sidecar.yaml'

const PROJECT_CHECKS = { checkLine: rejectNoBreakSpaces() }

/** None of these keys grants a permission. Any other key is rejected. */
const ProjectDefaults = z.strictObject(projectFields)
export type ProjectDefaults = z.infer<typeof ProjectDefaults>

/** Returns undefined if the file does not exist. */
export type FileReader = (name: string) => Promise<Buffer | undefined> | Buffer | undefined

/** Returns undefined if the project has no such file. `location` is its directory or URL. */
export async function loadProjectDefaults(
  location: string,
  readFile: FileReader = (name) => readRegularFile(join(location, name)),
): Promise<ProjectDefaults | undefined> {
  const path = `${location}/${PROJECT_FILE_NAME}`
  const bytes = await readFile(PROJECT_FILE_NAME)
  if (!bytes) {
    if (!(await readFile(MISNAMED_FILE_NAME))) return undefined
    throw createErrorWithFix(
      `${location}/${MISNAMED_FILE_NAME} is not read.`,
      `Rename it to ${PROJECT_FILE_NAME}.`,
    )
  }
  requireSmallFile(path, bytes.length)
  const defaults = parseInput(
    ProjectDefaults,
    parseYaml(bytes, path, PROJECT_CHECKS),
    `Bad settings in ${path}`,
  )
  if (defaults.setupCacheKey?.length && defaults.setup === undefined)
    throw createErrorWithFix(
      `${path} has setupCacheKey without setup.`,
      'Add the command, or remove the key.',
    )
  return defaults
}

function requireSmallFile(path: string, byteCount: number): void {
  if (byteCount > MAX_FILE_KIB * 1024)
    throw createErrorWithFix(`${path} exceeds ${MAX_FILE_KIB} KiB.`, 'Move long commands into scripts.')
}

/** An agent can create a FIFO, or a symlink to a file outside its roots, which an error would then quote. */
function readRegularFile(path: string): Buffer | undefined {
  const fix = 'It must be a readable regular file, and not a symlink.'
  return wrapSystemErrors(`Cannot read ${path}`, fix, () => {
    if (!lstatSync(path, { throwIfNoEntry: false })) return undefined
    const descriptor = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK | constants.O_NOFOLLOW)
    try {
      const stats = fstatSync(descriptor)
      if (!stats.isFile()) throw createErrorWithFix(`Cannot read ${path}.`, fix)
      requireSmallFile(path, stats.size)
      return readFileSync(descriptor)
    } finally {
      closeSync(descriptor)
    }
  })
}

/** Precedence, highest first: the call's arguments, what it inherits from `previous`, the project file. */
export function applyProjectDefaults<Submission extends ProjectDefaults>(
  submission: Submission,
  defaults: ProjectDefaults,
  { isNewClone, previous }: { isNewClone: boolean; previous: TaskRequest | undefined },
): Submission {
  const setup = submission.setup ?? defaults.setup
  const protectedPaths =
    submission.protectedPaths ?? previous?.protectedPaths ?? defaults.protectedPaths ?? []
  return {
    ...submission,
    verify: submission.verify ?? previous?.verify ?? defaults.verify,
    verifyRetries: submission.verifyRetries ?? defaults.verifyRetries,
    protectedPaths: [...protectedPaths, PROJECT_FILE_NAME],
    ...(isNewClone && {
      setup,
      // The file's key describes only the file's command.
      setupCacheKey:
        submission.setupCacheKey ?? (setup === defaults.setup ? defaults.setupCacheKey : undefined),
      copyFiles: submission.copyFiles ?? defaults.copyFiles,
    }),
  }
}
