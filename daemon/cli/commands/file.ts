import { MAX_PAGE_BYTES } from '../../tools/files.ts'
import { AppError } from '../../../shared/errors.ts'
import { withDaemonClient } from '../client/daemon-client.ts'
import { resolveTaskId } from '../client/ids.ts'
import type { ToolResults } from '../client/tool-results.ts'
import { createTaskCommand, formatExamples } from '../options.ts'
import { renderText } from '../output.ts'

export const command = createTaskCommand('file')
  .description('print a file as a finished task left it')
  .argument('<path>', "relative to the task's directory")
  .addHelpText('after', formatExamples('file 3f2a report.md', 'file 3f2a dist/logo.png > logo.png'))
  .action((task: string, path: string) =>
    withDaemonClient(async (sidecar) => {
      const args = { taskId: resolveTaskId(task), path, limit: MAX_PAGE_BYTES }
      for (let offset: number | undefined = 0; offset !== undefined;) {
        const { content, encoding, nextOffset }: ToolResults['task_file'] = await sidecar.call('task_file', {
          ...args,
          offset,
        })
        if (process.stdout.isTTY && encoding === 'base64')
          throw new AppError('invalid_input', 'The file is binary. Redirect the output to a file.')
        process.stdout.write(process.stdout.isTTY ? renderText([content]) : Buffer.from(content, encoding))
        offset = nextOffset
      }
    }),
  )
