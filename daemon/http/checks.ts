import type { TlsOptions } from 'node:tls'
import { createErrorWithFix } from '../utils/errors.ts'
import type { Config } from '../config/schema.ts'
import { getListenAddress, probeAddress, type Address } from './listen.ts'
import { isLoopback, OriginPolicy } from './origin-policy.ts'
import { loadTls } from './tls.ts'

/** Loads the listener settings that do not depend on the socket. Throws an `AppError` if they are invalid. */
export function prepareListenerConfig(config: Config) {
  return { originPolicy: new OriginPolicy(config), tls: config.http ? loadTls(config) : undefined }
}

/** Resolves the configured address. Throws if tokens would be sent to it unencrypted. */
export async function resolveSecureAddress(config: Config, tls: TlsOptions | undefined): Promise<Address> {
  const address = await getListenAddress(config)
  requireSecureTransport('host' in address ? address.host : undefined, config, tls)
  return address
}

/** Throws the error that starting a listener with `config` would throw, without serving a request. */
export async function requireUsableAddress(config: Config): Promise<void> {
  const { tls } = prepareListenerConfig({ ...config, http: true })
  await probeAddress(await resolveSecureAddress(config, tls))
}

export function requireSecureTransport(
  address: string | undefined,
  { trustProxy }: Config,
  tls: TlsOptions | undefined,
): void {
  if (address === undefined || isLoopback(address) || tls || trustProxy.length > 0) return
  throw createErrorWithFix(
    `Plain HTTP on ${address} would send tokens over the network unencrypted.`,
    'Set tlsCert and tlsKey, add the TLS proxy to trustProxy, or listen on 127.0.0.1.',
  )
}
