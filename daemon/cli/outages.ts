// Describes a failing model provider to the operator.
import { getSidecarHome } from '../../shared/home.ts'
import { describeModelKeyFix } from '../runtime/checks.ts'
import type { OutageReport } from '../tasks/provider-health.ts'
import { formatDuration } from './format.ts'

export function describeOutage({ provider, error, since }: OutageReport): string {
  return `${provider} has been failing for ${formatDuration(Date.now() - since)}: ${error.replace(/\s+/g, ' ')}`
}

export function describeOutageFix({ errorCode }: Pick<OutageReport, 'errorCode'>): string {
  switch (errorCode) {
    case 'model_auth_failed':
      return describeModelKeyFix(getSidecarHome())
    case 'model_quota_exceeded':
      return "Add credit to the provider's account."
    case 'model_unavailable':
      return 'Wait for the provider, or check the network, any proxy, and DEEPSEEK_BASE_URL where dsh starts.'
  }
}
