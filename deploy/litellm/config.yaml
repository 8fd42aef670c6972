# A LiteLLM proxy with edic in front of every model. docs/integrations.md explains it.
model_list:
  - model_name: assistant
    litellm_params:
      model: os.environ/MODEL
      api_base: os.environ/MODEL_URL
      api_key: os.environ/MODEL_API_KEY

guardrails:
  - guardrail_name: edic
    litellm_params:
      guardrail: generic_guardrail_api
      mode: pre_call
      default_on: true
      api_base: os.environ/EDIC_URL
      api_key: os.environ/EDIC_API_KEY
      forward_messages_as_sent: true
