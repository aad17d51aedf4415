import { spawn } from 'node:child_process'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { pathToFileURL } from 'node:url'
import { Command } from 'commander'
import { AppError } from '../../../shared/errors.ts'
import { getSidecarHome } from '../../../shared/home.ts'
import { getPanelUrl } from '../../../shared/panel.ts'
import { LOGIN_CODE_LIFETIME_MS, LoginRepository } from '../../panel/login-repository.ts'
import { fetchStatus } from '../client/daemon-client.ts'
import { resolveTaskId } from '../client/ids.ts'
import { formatExamples } from '../options.ts'
import { printLine, printNotice } from '../output.ts'
import { describeMissingEndpoint } from '../startup-banner.ts'
import { withSharedStore } from '../client/cluster-client.ts'

export const command = new Command('ui')
  .description('open the panel in a browser, with a one-time login link')
  .argument('[task]', 'open the review page of this id or id prefix')
  .option('--no-open', 'only print the link')
  .addHelpText('after', formatExamples('ui', 'ui 3f2a', 'ui --no-open'))
  .action(async (task: string | undefined, { open }: { open: boolean }) => {
    const taskId = task && resolveTaskId(task)
    const { endpoint, listening } = await fetchStatus()
    if (!listening)
      throw new AppError(
        'unavailable',
        `The panel needs the HTTP listener, but ${describeMissingEndpoint(getSidecarHome())}.`,
      )
    const login = await withSharedStore((store) => new LoginRepository(store).createCode())
    // A browser does not send the fragment, so the code stays out of a proxy's log.
    const link = `${getPanelUrl(endpoint)}#/tasks${taskId ? `/${taskId}` : ''}?login=${login}`
    printLine(link)
    printNotice(`This link logs in once, as an admin, within ${LOGIN_CODE_LIFETIME_MS / 60_000} minutes.`)
    if (open) openBrowser(link)
  })

/** Does nothing without a desktop, where `xdg-open` would use the link in a text browser. */
function openBrowser(link: string): void {
  const { BROWSER, DISPLAY, WAYLAND_DISPLAY } = process.env
  const desktopOpener = process.platform === 'darwin' ? 'open' : (DISPLAY || WAYLAND_DISPLAY) && 'xdg-open'
  const executable = BROWSER || desktopOpener
  if (!executable) return
  // Other users can read a command line, so the browser gets a private file that redirects to the link.
  const path = join(getSidecarHome(), 'login.html')
  const escapedLink = link.replace(/[&"<]/g, (character) => `&#${character.charCodeAt(0)};`)
  writeFileSync(path, `<!doctype html><meta http-equiv="refresh" content="0;url=${escapedLink}">`, {
    mode: 0o600,
  })
  spawn(executable, [pathToFileURL(path).href], { detached: true, stdio: 'ignore' })
    .on('error', () => printNotice(`Cannot run ${executable}. Open the link in a browser.`))
    .unref()
}
