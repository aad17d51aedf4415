// Writes the `files` of a task, and reads files for `task_file`.
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { MAX_FILE_BYTES, type FileProblem } from '../git-helper/file-page.ts'
import type { InputFile } from '../git-helper/input-files.ts'
import { quoteValue } from '../utils/parse.ts'
import { isIsolated } from '../utils/paths.ts'
import { truncateEnd } from '../utils/text.ts'
import { catchHelperError, formatCommandId } from './helper-client.ts'
import { listObjectDirectories, type OperationDependencies } from './session-operations.ts'
import type { AuthorizedLocation } from './types.ts'

export interface FilePageRequest {
  /** Normalised, and relative to the working directory. */
  path: string
  offset: number
  limit: number
  /** The task's end, in epoch ms. */
  finishedAt: number
}

const FILE_ERRORS: Record<FileProblem, [code: AppError['code'], predicate: string]> = {
  missing: ['not_found', "is not among the task's files. Pass a path relative to its working directory."],
  changed: [
    'conflict',
    'was changed after this task, which stored no copy of it. Read it with the id of a later task.',
  ],
  directory: ['invalid_input', 'is a directory. Pass the path of a file.'],
  symlink: ['invalid_input', "is a symlink, or passes through one. Pass the target's own path."],
  too_large: ['limit_exceeded', `exceeds ${MAX_FILE_BYTES / 2 ** 20} MiB. Have a task split or compress it.`],
}

const ARCHIVED_CLONE_NOTE =
  ' Files that git ignores are only in its clone, which was deleted or whose node is not responding.'

/** Idempotent. In a clone the files become part of the task's change, and `protectedPaths` accepts them as they are. */
export async function writeInputFiles(
  { helper, clones, store }: OperationDependencies,
  task: AuthorizedLocation,
  files: InputFile[],
): Promise<void> {
  const clone = isIsolated(task) ? clones.requireCreated(task.workdir) : undefined
  const input = { directory: task.workdir, files, temporaryName: `.dsh-sidecar-${task.id}` }
  try {
    const access = {
      location: task,
      id: formatCommandId(task, 'files'),
      writable: clone ? undefined : task.cwd,
    }
    await helper.call('writeInputFiles', input, access)
    if (!clone) return
    const trusted = await helper.call(
      'snapshotClone',
      {
        context: clones.createSnapshotContext(`merge:${task.id}`, clone),
        selection: { baseTree: clone.trees.trusted, paths: files.map(({ path }) => path) },
      },
      { location: task },
    )
    await store.write(() => clones.repository.updateTrees(task.workdir, { trusted }))
  } catch (error) {
    const { reason, conflicts } = catchHelperError(error)
    if (!conflicts)
      throw new AppError(
        'operation_failed',
        buildMessage`${apiName('files')} could not be written: ${reason}`,
      )
    throw new AppError(
      'conflict',
      buildMessage`none of ${apiName('files')} was written, because another file, a directory or a symlink blocks ${truncateEnd(conflicts.join(', '), 1000)}. Use other paths`,
    )
  }
}

export async function readFilePage(
  dependencies: OperationDependencies,
  task: AuthorizedLocation,
  request: FilePageRequest,
) {
  const { helper, changes, clones } = dependencies
  const change = changes.find(task.id)
  // Without the clone, each file is in the origin's repository or in one of the clone's changes.
  const isArchived = clones.repository.find(task.workdir)?.archived
  const sources = isArchived ? changes.listInClone(task.workdir) : change ? [change] : []
  const snapshot = change?.after
    ? { tree: change.after, objectDirectories: listObjectDirectories(dependencies, task.workdir, sources) }
    : undefined
  if (isArchived && !snapshot) clones.require(task.workdir)
  const context = helper.createSnapshotContext(`file:${task.id}`, isArchived ? task.cwd : task.workdir)
  const page = await helper
    .call('readFilePage', { ...request, context, snapshot }, { location: task })
    .catch((error: unknown) => {
      const { reason } = catchHelperError(error)
      throw new AppError('operation_failed', `${quoteValue(request.path)} could not be read: ${reason}.`)
    })
  if (page.problem !== undefined) {
    const [code, predicate] = FILE_ERRORS[page.problem]
    const note = isArchived && page.problem === 'missing' ? ARCHIVED_CLONE_NOTE : ''
    throw new AppError(code, `${quoteValue(request.path)} ${predicate}${note}`)
  }
  if (request.offset <= page.totalBytes) return page
  throw new AppError(
    'invalid_input',
    `offset is past the end of this file (${page.totalBytes} bytes). Start at 0, then pass each nextOffset.`,
  )
}
