import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { Command } from 'commander'
import { stringify } from 'yaml'
import { expandPath } from '../../../shared/home.ts'
import { requireDirectory } from '../../config/load.ts'
import { PROJECT_FILE_NAME } from '../../project/file-name.ts'
import { loadProjectDefaults, type ProjectDefaults } from '../../project/project-file.ts'
import { proposeProjectDefaults } from '../../project/proposal.ts'
import { wrapSystemErrors } from '../../utils/errors.ts'
import { formatExamples, type JsonOption } from '../options.ts'
import { printJson, printLine, printNotice } from '../output.ts'

const HEADER =
  '# Defaults for the tasks of dsh-sidecar in this directory. The arguments of a call override them.'
/** Each is written as a comment, unless the proposal has that key. */
const EXAMPLE_LINES = {
  setup: './install-dependencies.sh',
  verify: './run-tests.sh',
  isolate: 'true # Run each task in a clone. setup and copyFiles apply only there.',
  protectedPaths: '[test]',
  copyFiles: '[.env]',
}

export const command = new Command('init')
  .description(`propose a ${PROJECT_FILE_NAME} with defaults for a project's tasks, or check an existing one`)
  .argument('[directory]', "the project's directory (default: the current directory)")
  .option('-n, --dry-run', 'print the proposal, and write nothing')
  .option('--json', 'print the settings as JSON')
  .addHelpText('after', formatExamples('init', 'init ~/dsh-work/shop --dry-run'))
  .action(async (path: string | undefined, { dryRun, json }: JsonOption & { dryRun?: boolean }) => {
    const directory = requireDirectory(expandPath(path ?? '.'), 'directory')
    const filePath = join(directory, PROJECT_FILE_NAME)
    const existing = await loadProjectDefaults(directory)
    const settings = existing ?? proposeProjectDefaults(directory)
    const text = existing ? formatSettings(existing) : formatProposal(settings)
    if (!existing && !dryRun)
      wrapSystemErrors(`Cannot write ${filePath}`, 'Check the permissions of its directory.', () =>
        writeFileSync(filePath, `${text}\n`, { flag: 'wx' }),
      )
    if (json) printJson(settings)
    else printLine(text)
    if (existing) printNotice(`${filePath} exists and is valid, so it was not changed.`)
    else if (!dryRun) printNotice(`Wrote ${filePath}. Review its commands, and commit it.`)
  })

const formatSettings = (settings: ProjectDefaults) => stringify(settings, { lineWidth: 0 }).trimEnd()

function formatProposal(settings: ProjectDefaults): string {
  const examples = Object.entries(EXAMPLE_LINES)
    .filter(([key]) => settings[key as keyof ProjectDefaults] === undefined)
    .map(([key, value]) => `# ${key}: ${value}`)
  const settingLines = Object.values(settings).some(Boolean) ? [formatSettings(settings)] : []
  return [HEADER, ...settingLines, ...examples].join('\n')
}
