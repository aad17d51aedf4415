import { resolveRoots } from '../config/load.ts'
import type { Config } from '../config/schema.ts'
import { prepareListenerConfig, resolveSecureAddress } from '../http/checks.ts'
import { validateSandboxConfig } from '../sandbox/config-checks.ts'
import { loadReceivers } from '../webhooks/receivers.ts'

/**
 * Throws the `AppError` that `serve` would throw for `config`, without binding or writing anything.
 * `isCredential` identifies secret files that systemd provides, which this process cannot read.
 */
export async function validateStartupConfig(
  config: Config,
  home: string,
  isCredential: (secretFile: string) => boolean,
): Promise<void> {
  if (config.workspaceRoots.length > 0) resolveRoots(config)
  validateSandboxConfig(config, home)
  const webhooks = config.webhooks.map((hook) =>
    hook.secretFile && !hook.secret && isCredential(hook.secretFile)
      ? { ...hook, secretFile: undefined, secret: 'a credential' }
      : hook,
  )
  loadReceivers({ ...config, webhooks }, home)
  const { tls } = prepareListenerConfig(config)
  if (config.http) await resolveSecureAddress(config, tls)
}
