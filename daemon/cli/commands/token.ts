import { Command, InvalidArgumentError } from 'commander'
import { z } from 'zod'
import { DEFAULT_SCOPES, Scope } from '../../auth/caller.ts'
import type { Token } from '../../auth/token-repository.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { withSharedTokens } from '../client/cluster-client.ts'
import type { TokenOptions } from '../connect/grant.ts'
import {
  collectValues,
  createTokenRootOption,
  createChoiceParser,
  createMaxSandboxOption,
  type JsonOption,
} from '../options.ts'
import { parseMilliseconds } from '../../utils/time.ts'
import { printJson, printNotice } from '../output.ts'
import { withTokens } from '../store-access.ts'
import { formatTable } from '../table.ts'

interface CreateOptions extends Pick<TokenOptions, 'root' | 'maxSandbox'> {
  repository?: string[]
  scope?: Scope[]
  expires?: number
}

export const command = new Command('token').description('create and manage the bearer tokens of clients')

command
  .command('create')
  .description('create a token, and print only its secret on stdout')
  .argument('<name>', "the client's name, such as hermes")
  .addOption(createTokenRootOption())
  .option(
    '--repository <glob>',
    'repository URLs that it may use, among allowedRepositories; repeatable (default: none with --root, otherwise all)',
    collectValues,
  )
  .addOption(createMaxSandboxOption())
  .option(
    '--scope <scopes>',
    `any of ${Scope.options.join(',')} (default: ${DEFAULT_SCOPES.join(',')})`,
    parseScopes,
  )
  .option(
    '--expires <when>',
    'a lifetime such as 12h or 30d, or a date such as 2030-01-31 (UTC)',
    parseExpiry,
  )
  .action(async (name: string, { root, repository, maxSandbox, scope, expires }: CreateOptions) => {
    const token = {
      name,
      scopes: scope,
      maxSandbox,
      roots: root,
      repositories: repository,
      expiresAt: expires,
    }
    console.log(await withSharedTokens((tokens) => tokens.create(token)))
  })

command
  .command('list')
  .description('list the tokens, without their secrets')
  .option('--json', 'print JSON')
  .action(async ({ json }: JsonOption) => {
    const tokens = await withTokens((repository) => repository.list())
    if (json) return printJson(tokens.map((token) => ({ ...token, state: getTokenState(token) })))
    if (tokens.length === 0)
      return printNotice(`There are no tokens. Run: ${formatCliCommand('token create NAME')}`)
    const header = ['NAME', 'STATE', 'SCOPES', 'MAX SANDBOX', 'EXPIRES', 'ROOTS', 'REPOSITORIES']
    console.log(formatTable([header, ...tokens.map(formatRow)]))
  })

command
  .command('revoke')
  .description('revoke a token immediately, close its streams and cancel its unfinished tasks')
  .argument('<name>')
  .action(async (name: string) => {
    await withSharedTokens((tokens) => tokens.revoke(name), { isUrgent: true })
    printNotice(`The token "${name}" is revoked.`)
  })

command
  .command('rotate')
  .description('replace its secret and print the new one; its permissions, tasks and sessions stay')
  .argument('<name>')
  .action(async (name: string) =>
    console.log(await withSharedTokens((tokens) => tokens.rotate(name), { isUrgent: true })),
  )

function parseScopes(list: string, previous: string[] = []): string[] {
  return [...previous, ...list.split(',').map(createChoiceParser(Scope.options))]
}

function parseExpiry(text: string): number {
  const isDate = z.union([z.iso.date(), z.iso.datetime({ offset: true })]).safeParse(text).success
  const time = isDate ? Date.parse(text) : Date.now() + parseMilliseconds(text)
  if (time > Date.now()) return time
  throw new InvalidArgumentError('Expected a lifetime such as 90m, 12h or 30d, or a date in the future.')
}

export function getTokenState({ revokedAt, expiresAt = Infinity }: Token): string {
  if (revokedAt !== undefined) return 'revoked'
  return expiresAt <= Date.now() ? 'expired' : 'active'
}

function formatRow(token: Token): string[] {
  return [
    token.name,
    getTokenState(token),
    token.scopes.join(','),
    token.maxSandbox ?? "(the daemon's)",
    token.expiresAt === undefined ? 'never' : new Date(token.expiresAt).toISOString().replace(/\.\d+/, ''),
    token.roots?.join(', ') ?? "(the daemon's)",
    token.repositories?.join(', ') ?? (token.roots ? 'none' : "(the daemon's)"),
  ]
}
