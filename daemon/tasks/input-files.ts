// Validates the `files` argument of a submission.
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { listParents } from '../git-helper/files.ts'
import type { InputFile } from '../git-helper/input-files.ts'
import { isProjectFile } from '../project/file-name.ts'
import { quoteValue } from '../utils/parse.ts'
import { normaliseFilePath } from '../utils/paths.ts'

export interface FileArgument {
  path: string
  content: string
  encoding?: 'utf8' | 'base64'
}

const MAX_TOTAL_MIB = 10
/** Includes the URL-safe alphabet. */
const NON_BASE64_CHARACTER = /[^\w+/-]/

export function resolveInputFiles(
  files: FileArgument[],
  location: { cwd: string; workdir: string },
): InputFile[] {
  const resolved = files.map((file) => ({
    path: normaliseFilePath('files', file.path, location),
    content: decodeContent(file),
  }))
  const paths = resolved.map(({ path }) => path)
  for (const [index, path] of paths.entries()) {
    if (isProjectFile(path))
      throw createFileError(
        path,
        'is a project file, which no task may write. Pass its settings as arguments',
      )
    if (paths.indexOf(path) < index) throw createFileError(path, 'is given twice. Remove one entry')
    if (listParents(path).some((parent) => paths.includes(parent)))
      throw createFileError(path, 'is below the path of another entry. Rename one of them')
  }
  if (resolved.reduce((sum, { content }) => sum + content.length, 0) > MAX_TOTAL_MIB * 2 ** 20)
    throw new AppError(
      'limit_exceeded',
      buildMessage`${apiName('files')} exceeds ${MAX_TOTAL_MIB} MiB in total. Send the files with several tasks.`,
    )
  return resolved.map(({ path, content }) => ({ path, base64: content.toString('base64') }))
}

/** Adds the paths of `files` to the background that the agent gets. */
export function addFileList(context: string | undefined, files: InputFile[] = []): string | undefined {
  if (files.length === 0) return context
  const list = `These files were added to the working directory:\n${files.map(({ path }) => path).join('\n')}`
  return context === undefined ? list : `${context}\n\n${list}`
}

/** Node's decoder skips invalid characters, so they are rejected first. */
function decodeContent({ path, content, encoding }: FileArgument): Buffer {
  if (encoding !== 'base64') return Buffer.from(content)
  const digits = content.replace(/\s/g, '').replace(/={1,2}$/, '')
  if (NON_BASE64_CHARACTER.test(digits) || digits.length % 4 === 1)
    throw createFileError(path, 'has content that is not base64. Correct it, or leave out encoding')
  return Buffer.from(digits, 'base64')
}

function createFileError(path: string, predicate: string): AppError {
  return new AppError('invalid_input', buildMessage`${quoteValue(path)} in ${apiName('files')} ${predicate}.`)
}
